"""Tidying up after a study: deleting what no study uses, and archiving what one found."""
