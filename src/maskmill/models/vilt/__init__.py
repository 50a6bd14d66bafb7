"""ViLT (Kim, Son and Kim, 2021): one transformer that reads a text and an image together."""
