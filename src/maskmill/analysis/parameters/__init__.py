"""Read what people type in a notebook's parameters cell: studies, names and rates.

A wrong value raises an InputError of one line, which lists the right values.
"""
