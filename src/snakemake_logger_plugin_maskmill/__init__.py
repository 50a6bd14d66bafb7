"""`logger: maskmill`. Snakemake finds its logger plugins by the names of their packages."""

from maskmill.console.log_handler import LogHandler

__all__ = ["LogHandler"]
