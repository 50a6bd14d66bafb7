"""What a study will cost, in FLOPs, hours and disk, before any of it runs."""
