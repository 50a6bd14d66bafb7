"""Reading from Slurm the limits that a cluster sets on this user's jobs."""

import getpass
import re
from dataclasses import dataclass

from maskmill.core import slurm
from maskmill.study.site import Site


@dataclass(frozen=True)
class Limits:
    """A user's limits. None means that there is no limit, or that Slurm does not report it."""

    jobs: int | None  # the most jobs that may be queued or running at once
    minutes: int | None  # the longest time that one GPU job may take


def _parse_minutes(text: str) -> int | None:
    """Convert Slurm's [days-][hours:]minutes:seconds to minutes. Other text gives None."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d\d", text.strip())
    if not match:
        return None
    days, hours, minutes = (int(group or 0) for group in match.groups())
    return 1440 * days + 60 * hours + minutes


def _query_accounting(*query: str) -> list[list[str]]:
    """Return the rows of `sacctmgr show`. There are none where accounting is off."""
    sacctmgr = slurm.run_command("sacctmgr", "--noheader", "--parsable2", "show", *query)
    if sacctmgr.returncode:
        return []
    return [line.split("|") for line in sacctmgr.stdout.splitlines()]


def _default_account(user: str) -> str:
    rows = _query_accounting("user", user, "format=DefaultAccount")
    return "".join(rows[0]) if rows else ""


def _account_limits(site: Site) -> tuple[str, str]:
    """Return the limits on the number of jobs and on a job's time, as Slurm prints them.

    A limit that is not set is an empty string. The limits of a QOS override those of the account.
    """
    user = getpass.getuser()
    account = site.account or _default_account(user)
    fields = "format=Partition,MaxSubmit,MaxWall,DefaultQOS"
    rows = _query_accounting("association", f"user={user}", f"account={account}", fields)
    applicable = [row for row in rows if len(row) == 4 and row[0] in ("", site.partition)]
    # `max` prefers the row that names the partition to the one that applies to all partitions.
    _, max_jobs, max_time, default_qos = max(applicable, default=[""] * 4)
    if qos := site.qos or default_qos:
        for row in _query_accounting("qos", qos, "format=MaxSubmitPU,MaxWall"):
            max_jobs = row[0] or max_jobs
            max_time = row[1] or max_time
    return max_jobs, max_time


def _partition_minutes(site: Site) -> int | None:
    """Return the longest time limit among the site's partitions, or None if one has no limit."""
    options = [f"--partition={site.partition}"] if site.partition else []
    listing = slurm.run_command("sinfo", "--noheader", "--format=%P %l", *options).stdout
    limits = []
    for line in listing.splitlines():
        name, limit = line.split()
        if site.partition or name.endswith("*"):  # A star marks the default partition.
            limits.append(_parse_minutes(limit))
    if not all(limits):
        return None
    return max(filter(None, limits), default=None)


def queue_limits(site: Site) -> Limits:
    """Return the limits that the account, its QOS and the partition set together."""
    max_jobs, max_time = _account_limits(site)
    time_limits = (_partition_minutes(site), _parse_minutes(max_time))
    return Limits(
        jobs=int(max_jobs) if max_jobs.isdigit() else None,
        minutes=min(filter(None, time_limits), default=None),
    )
