"""Our speed and memory against transformers' ViLT. docs/performance.md describes each row."""
