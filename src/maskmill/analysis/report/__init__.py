"""Write a study's tables, figures and report.html."""
