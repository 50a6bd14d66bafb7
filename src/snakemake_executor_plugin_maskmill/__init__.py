"""`executor: maskmill`. Snakemake finds its executor plugins by the names of their packages."""

from snakemake_interface_executor_plugins.settings import CommonSettings

from maskmill.cluster.executor import Executor, ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)
