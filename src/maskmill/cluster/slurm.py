"""Asking Slurm. Only squeue is needed for a job's state, so accounting may be off."""

import getpass
import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
    *("OUT_OF_MEMORY", "DEADLINE", "REVOKED"),
)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    name: str
    comment: str

    @property
    def alive(self) -> bool:
        return self.state not in ENDED


def ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def tag(results: Path) -> str:
    """The start of the name of every job that works for this results folder."""
    return f"maskmill-{hashlib.sha256(str(results.resolve()).encode()).hexdigest()[:8]}"


def jobs(prefix: str = "maskmill-") -> list[Job] | None:
    """This user's jobs that Slurm still remembers, or None if it does not answer."""
    whose, fields = f"--user={getpass.getuser()}", "--format=%i|%T|%j|%k"
    done = ask("squeue", whose, "--states=all", "--noheader", fields)
    if done.returncode:
        return None
    rows = (line.split("|", 3) for line in done.stdout.splitlines())
    return [Job(*row) for row in rows if len(row) == 4 and row[2].startswith(prefix)]


def state(job_id: str) -> str:
    return ask("squeue", f"--jobs={job_id}", "--noheader", "--format=%T").stdout.strip()


def is_running(job_id: str) -> bool:
    return state(job_id) in ("RUNNING", "COMPLETING", "SUSPENDED")


def first_host(node_list: str) -> str:
    return ask("scontrol", "show", "hostnames", node_list).stdout.partition("\n")[0]
