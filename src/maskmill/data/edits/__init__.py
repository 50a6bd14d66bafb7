"""ViLEM's word edits: a frozen BERT's candidates, their cache, and WordNet's synonyms."""
