"""ViLT (Kim, Son and Kim, 2021) and its losses, as functions of tensors."""
