"""CLIP and SigLIP, as transformers has them."""
