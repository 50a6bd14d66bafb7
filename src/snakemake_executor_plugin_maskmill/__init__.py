"""`executor: maskmill`. Snakemake finds its executor plugins by the names of their packages."""

from snakemake_executor_plugin_slurm import common_settings

from maskmill.cluster.executor import Executor, ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
