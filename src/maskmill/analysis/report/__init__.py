"""Running the notebooks, and writing tables, figures and report.html."""
