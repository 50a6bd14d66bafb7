"""Carrying out one run, and gathering the results of many."""
