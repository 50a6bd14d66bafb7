"""The limits that a cluster sets this user, as far as Slurm tells them."""

import getpass
import re
from dataclasses import dataclass

from maskmill.cluster import slurm
from maskmill.study.site import Site


@dataclass(frozen=True)
class Limits:
    jobs: int | None  # queued or running, at once
    minutes: int | None  # of one GPU job


def _minutes(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d\d", text.strip())
    return 1440 * int(found[1] or 0) + 60 * int(found[2] or 0) + int(found[3]) if found else None


def _accounting(*query: str) -> list[list[str]]:
    """No rows where accounting is off."""
    done = slurm.ask("sacctmgr", "--noheader", "--parsable2", "show", *query)
    return [] if done.returncode else [line.split("|") for line in done.stdout.splitlines()]


def _of_account(site: Site) -> tuple[str, str]:
    """Return the limits on jobs and on time. A QOS's come before its account's."""
    user = getpass.getuser()
    account = site.account or "".join(
        *_accounting("user", user, "format=DefaultAccount")[:1] or [[]]
    )
    fields = "format=Partition,MaxSubmit,MaxWall,DefaultQOS"
    rows = _accounting("association", f"user={user}", f"account={account}", fields)
    fitting = [row for row in rows if len(row) == 4 and row[0] in ("", site.partition)]
    _, jobs, time, default_qos = max(fitting, default=[""] * 4)  # The partition's own is first.
    if qos := site.qos or default_qos:
        for row in _accounting("qos", qos, "format=MaxSubmitPU,MaxWall"):
            jobs, time = row[0] or jobs, row[1] or time
    return jobs, time


def queue_limits(site: Site) -> Limits:
    jobs, time = _of_account(site)
    where = [f"--partition={site.partition}"] if site.partition else []
    listed = slurm.ask("sinfo", "--noheader", "--format=%P %l", *where).stdout
    rows = (line.split() for line in listed.splitlines())
    times = [_minutes(limit) for name, limit in rows if site.partition or name.endswith("*")]
    of_partition = max(filter(None, times)) if times and all(times) else None
    minutes = min(filter(None, (of_partition, _minutes(time))), default=None)
    return Limits(int(jobs) if jobs.isdigit() else None, minutes)
