def in_report(path):
    """Mark a figure or a table for `snakemake --report`, which shows one format of each."""
    if path.suffix in (".pdf", ".md", ".tex"):
        return path
    category = {".png": "Figures", ".csv": "Tables", ".html": "Report"}[path.suffix]
    return report(path, category=category, labels={"name": path.stem})
