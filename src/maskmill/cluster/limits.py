"""Reading from Slurm the limits that a cluster sets on this user's jobs."""

import getpass
from dataclasses import dataclass

from maskmill.core import slurm
from maskmill.study.site import Site


@dataclass(frozen=True)
class Limits:
    """A user's limits. None means that there is no limit, or that Slurm does not report it."""

    jobs: int | None  # the most jobs that may be queued or running at once
    minutes: int | None  # the longest time that one GPU job may take


def _query_accounting(*query: str, fields: str) -> list[list[str]]:
    """Return the rows of `sacctmgr show`. There are none where accounting is off."""
    command = ("sacctmgr", "--noheader", "--parsable2", "show", *query, f"format={fields}")
    rows = [line.split("|") for line in slurm.run_command(*command).stdout.splitlines()]
    return [row for row in rows if len(row) == len(fields.split(","))]


def _account_limits(site: Site) -> tuple[str, str]:
    """Return the limits on the number of jobs and on a job's time, as Slurm prints them.

    A limit that is not set is an empty string. The limits of a QOS override those of the account.
    """
    user = getpass.getuser()
    defaults = dict(_query_accounting("user", user, fields="User,DefaultAccount"))
    account = f"account={site.account or defaults.get(user, '')}"
    fields = "Partition,MaxSubmit,MaxWall,DefaultQOS"
    rows = _query_accounting("association", f"user={user}", account, fields=fields)
    applicable = [row for row in rows if row[0] in ("", site.partition)]
    # `max` prefers the row that names the partition to the one that applies to all partitions.
    _, max_jobs, max_time, default_qos = max(applicable, default=[""] * 4)
    if qos := site.qos or default_qos:
        for row in _query_accounting("qos", qos, fields="MaxSubmitPU,MaxWall"):
            max_jobs = row[0] or max_jobs
            max_time = row[1] or max_time
    return max_jobs, max_time


def queue_limits(site: Site) -> Limits:
    """Return the limits that the account, its QOS and the partition set together."""
    max_jobs, max_time = _account_limits(site)
    # A job may go to any of the site's partitions, so the longest limit counts. 0 is no limit.
    offered = [
        slurm.parse_seconds(limit) for (limit,) in slurm.partition_rows(site.partition, "%l")
    ]
    limits = (max(offered, default=0) if all(offered) else 0, slurm.parse_seconds(max_time))
    return Limits(
        jobs=int(max_jobs) if max_jobs.isdigit() else None,
        minutes=min((seconds // 60 for seconds in limits if seconds), default=None),
    )
