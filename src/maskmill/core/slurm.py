"""Running Slurm's commands. A job's state comes from squeue alone, so accounting may be off.

Many sites wrap these commands in scripts that print a banner, so no output is taken whole.
"""

import getpass
import hashlib
import os
import re
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from maskmill.core.errors import MaskmillError
from maskmill.core.files import write_text

# The states in which a job has ended.
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
    *("OUT_OF_MEMORY", "DEADLINE", "REVOKED"),
)
# The states in which a job has ended through no fault of its own.
INFRASTRUCTURE_FAILURES = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
# This is not one of Slurm's states. It stands for a job that squeue no longer lists.
FORGOTTEN = "FORGOTTEN"
# A job sets this to the number of Snakemake's jobs that it holds. It overrides `runs_per_gpu`.
RUNS_VARIABLE = "MASKMILL_RUNS_PER_GPU"
# These errors mean that the queue is full or closed for now, or that Slurm is busy.
_TRANSIENT_ERRORS = re.compile(
    r"MaxSubmit|GrpSubmit|Socket timed out|Unable to contact slurm controller|timed out after"
    r"|temporarily un|Connection refused|Required (node|partition) not available|Zero Bytes"
)
# With these, a user's shell would filter our listings, or change what a command does.
_USER_PREFERENCES = (
    *("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_", "SACCTMGR_"),
    *("SBATCH_WAIT", "SBATCH_ARRAY_INX"),
)
_ROW = "maskmill-row"
_COMMENTS_IN = "listed-in:"


@dataclass(frozen=True)
class SlurmJob:
    """One row of squeue. The comment says which Snakemake job it runs, or is "doctor"."""

    id: str
    state: str
    name: str = ""
    comment: str = ""
    reason: str = ""  # why it waits, if it does and Slurm says why
    nodes: str = ""
    gpu_seconds: int = 0  # so far

    @property
    def alive(self) -> bool:
        """Return whether the job is still queued or running."""
        return self.state not in (*ENDED, FORGOTTEN)

    @property
    def is_driver(self) -> bool:
        """Return whether the job runs Snakemake itself, for `maskmill submit`."""
        return bool(re.match(r"maskmill-\w+-driver-", self.name))


class Refused(MaskmillError):
    """A command of Slurm's has failed. The message is its own, on one line."""

    def __init__(self, stderr: str) -> None:
        errors = [line for line in stderr.splitlines() if re.search("error|fail|fatal", line)]
        super().__init__(" ".join(" ".join(errors or [stderr]).split()))

    @property
    def is_transient(self) -> bool:
        """Return whether the same command may succeed later."""
        return bool(_TRANSIENT_ERRORS.search(str(self)))


def run_command(*command: str, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. A missing program or a timeout gives exit code 1."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(_USER_PREFERENCES)}
    try:
        return subprocess.run(
            command, input=stdin, env=env, capture_output=True, errors="replace", timeout=120
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]}: timed out after 120 s")


def listing(*command: str, fields: str) -> list[list[str]]:
    """Return the rows of squeue or sinfo, with `fields` such as "%i %T". It may raise Refused."""
    columns = fields.split()
    done = run_command(*command, "--noheader", f"--format={'|'.join([_ROW, *columns])}")
    if done.returncode:
        raise Refused(done.stderr)
    rows = re.findall(rf"{_ROW}\|(.*)", done.stdout)
    return [row.split("|", len(columns) - 1) for row in rows]


def submit(options: Sequence[str], script: str, wrap: bool = False) -> str:
    """Queue a shell script and return the job's id, or raise Refused. `wrap` passes it inline."""
    command = ["sbatch", "--parsable", "--export=ALL", *options]
    if wrap:
        sbatch = run_command(*command, f"--wrap={script}")
    else:
        sbatch = run_command(*command, stdin=f"#!/bin/sh\n{script}\n")
    if sbatch.returncode:
        raise Refused(sbatch.stderr)
    ids = re.findall(
        r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", sbatch.stdout
    )
    if len(ids) == 1:
        return ids[0]
    # A banner has hidden the id, or has a line that looks like one. Ours is the newest of its name.
    named = [job.id for job in jobs() or () if f"--job-name={job.name}" in options]
    known = [job_id for job_id in named if job_id in ids or not ids]
    if not known:
        raise Refused("the id of the new job is temporarily unknown")
    return max(known, key=int)


def clear_job_variables() -> None:
    """Remove from the environment the variables that describe the current Slurm job.

    Jobs that this process submits would otherwise inherit that job's layout. Those that say where
    Slurm is are kept.
    """
    for name in list(os.environ):
        if name.startswith("SLURM_") and not name.startswith(("SLURM_CONF", "SLURM_CLUSTERS")):
            del os.environ[name]


def job_name_prefix(results: Path) -> str:
    """Return the prefix of the name of every job that writes to this results folder."""
    return f"maskmill-{hashlib.sha256(str(results.resolve()).encode()).hexdigest()[:8]}"


def parse_seconds(text: str) -> int:
    """Convert Slurm's [days-][hours:]minutes:seconds to seconds. Other text gives 0."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d\d)", text.strip())
    days, hours, minutes, seconds = map(int, match.groups("0")) if match else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def join_comments(comments: list[str], results: Path) -> str:
    """Return the comment of a job that holds the Snakemake jobs with these comments.

    Slurm keeps only 1,024 characters of one, so several go in a file, which the comment names.
    """
    if len(comments) == 1:
        return comments[0]
    path = results.absolute() / "logs/shared-jobs" / uuid.uuid4().hex[:12]
    write_text(path, "\n".join(comments))
    return f"{_COMMENTS_IN}{path}"


def _comments(comment: str) -> list[str]:
    if comment.startswith(_COMMENTS_IN):
        with suppress(OSError):
            return Path(comment.removeprefix(_COMMENTS_IN)).read_text().splitlines()
    return [comment]


def jobs(prefix: str = "maskmill-") -> list[SlurmJob] | None:
    """Return this user's jobs whose names start with `prefix`, or None if Slurm does not answer.

    Jobs that have ended are included for as long as Slurm remembers them. A job that holds several
    of Snakemake's jobs is listed once for each.
    """
    squeue = ("squeue", f"--user={getpass.getuser()}", "--all", "--states=all")
    try:
        rows = listing(*squeue, fields="%i %T %r %N %M %D %b %j %k")
    except Refused:
        return None
    found = []
    for job_id, state, reason, nodes, used, node_count, gres, name, comment in rows:
        if name.startswith(prefix):
            gpus = re.search(r"gpu(?::[^:,]+)?[:=](\d+)(?:,|$)", gres)  # on each node
            seconds = parse_seconds(used)
            charged = seconds and gpus and seconds * int(node_count) * int(gpus[1])
            reason = reason if state == "PENDING" and reason != "None" else ""
            found += [
                SlurmJob(job_id, state, name, each, reason, nodes, charged or 0)
                for each in _comments(comment)
            ]
    return found


def has_been_used(results: Path) -> bool:
    """Return whether a study in this folder of results was ever launched or submitted on Slurm."""
    return any(results.glob("logs/*/launch-*.json")) or any(results.glob("logs/*/snakemake.log"))


def jobs_for(results: Path) -> list[SlurmJob] | None:
    """Return the jobs for this results folder, or None if it has never used Slurm."""
    has_used_slurm = has_been_used(results)
    return jobs(job_name_prefix(results)) if has_used_slurm else None


def find(queue: list[SlurmJob], job_id: str) -> SlurmJob:
    """Return a job's row in `queue`. One that is not listed there is FORGOTTEN."""
    return next((job for job in queue if job.id == job_id), SlurmJob(job_id, FORGOTTEN))


def state(job_id: str) -> str | None:
    """Ask Slurm for the state of any user's job. Return None if Slurm does not answer."""
    try:
        rows = listing("squeue", f"--jobs={job_id}", "--all", "--states=all", fields="%T")
    except Refused as refusal:
        return FORGOTTEN if "Invalid job id" in str(refusal) else None
    return rows[0][0] if rows else FORGOTTEN


def may_be_running(job_id: str) -> bool:
    """Return whether a job may still be running. If Slurm does not answer, assume that it is."""
    has_slurm = bool(shutil.which("squeue"))
    return has_slurm and state(job_id) in (None, "RUNNING", "COMPLETING", "SUSPENDED")


def hosts(node_list: str) -> list[str]:
    """Expand a node list, such as "n[1-2]", to the names of its nodes."""
    if not node_list:
        return []
    lines = run_command("scontrol", "show", "hostnames", node_list).stdout.splitlines()
    stems = [name.partition("[")[0] for name in re.sub(r"\[.*?\]", "[", node_list).split(",")]
    return [line for line in lines if line.startswith(tuple(stems)) and " " not in line]


def partition_rows(partition: str | None, fields: str) -> list[list[str]]:
    """Return `fields` for each node of `partition` or the default one, if Slurm answers."""
    options = [f"--partition={partition}"] if partition else []
    with suppress(Refused):
        rows = listing("sinfo", "--Node", *options, fields=f"%P {fields}")
        return [row[1:] for row in rows if partition or row[0].endswith("*")]
    return []


def healthy_nodes(partition: str | None) -> set[str]:
    """Return the nodes that are up, busy or not, in `partition` or else the default partition."""
    rows = partition_rows(partition, "%N %t")
    return {node for node, state in rows if re.fullmatch(r"(idle|mix|alloc|comp)[-+~#]?", state)}


def first_address(node_list: str) -> str:
    """Return the network address of the first node, which may differ from Slurm's name for it."""
    names = hosts(node_list)
    name = names[0] if names else ""
    match = re.search(r"NodeAddr=(\S+)", run_command("scontrol", "show", "node", name).stdout)
    return match[1] if match else name
