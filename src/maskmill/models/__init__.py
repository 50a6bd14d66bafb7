"""Model families, and what training and scoring may ask of any model."""
