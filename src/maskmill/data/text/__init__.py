"""Tokenizers, word classes, answers and PMI tables."""
