"""Decoding images, and turning them into patches, squares or a frozen network's features."""
