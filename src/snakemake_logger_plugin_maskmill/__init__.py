"""`logger: maskmill`. Snakemake finds its logger plugins by the names of their packages."""

from maskmill.api.console.log_handler import LogHandler

__all__ = ["LogHandler"]
