"""Checking a site, for `maskmill doctor` and before a study's first GPU job.

Queue limits and disk space are checked from the login node. The compute nodes are checked by one
small job, which runs `maskmill probe`.
"""

import hashlib
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from maskmill.cluster.findings import Finding, Verdict
from maskmill.cluster.limits import queue_limits
from maskmill.cluster.requests import sbatch_options, setup_lines, srun, training_request
from maskmill.core import slurm
from maskmill.core.files import is_invalid_json, nearest_existing, read_json, write_json
from maskmill.core.settings import ComputeSettings
from maskmill.planning.plan import Plan
from maskmill.study.hardware import visible_gpus

# The probe takes about a minute, but a first import from a shared disk can be slow.
_PROBE_MINUTES = 10
_MIN_FREE_GB = 1
_SEVERITY = {"ok": 0, "warning": 1, "failed": 2}


def _queue_findings(plan: Plan) -> Iterator[Finding]:
    """Compare the site file's `time_limit` and `max_jobs` with Slurm's limits."""
    site = plan.site
    limits = queue_limits(site)
    if limits.minutes and site.minutes > limits.minutes:
        detail = (
            f"a job may take {limits.minutes} minutes, and time_limit asks for {site.minutes}. "
            f"Lower it in {plan.site_file}."
        )
        yield Finding("queue", "failed", detail)
    elif limits.minutes:
        yield Finding("queue", "ok", f"a job may take {limits.minutes} minutes.")

    if not limits.jobs:
        yield Finding("queue", "ok", "Slurm names no limit on your number of jobs.")
    elif 0 < (site.max_jobs or 0) <= limits.jobs:
        yield Finding("queue", "ok", f"you may have {limits.jobs} job(s) at once.")
    else:
        detail = (
            f"you may have {limits.jobs} job(s) at once. The others wait in Snakemake. Set "
            f"`max_jobs: {limits.jobs}` in {plan.site_file} to avoid refused submissions."
        )
        yield Finding("queue", "warning", detail)


def _output_folders(plan: Plan) -> list[Path]:
    return [plan.paths.results.absolute(), plan.paths.cache.absolute()]


def _disk_findings(plan: Plan) -> Iterator[Finding]:
    for folder in _output_folders(plan):
        free_gb = shutil.disk_usage(nearest_existing(folder)).free / 1e9
        if free_gb < _MIN_FREE_GB:
            detail = f"{folder} has {free_gb:.2f} GB free. Name another folder in {plan.site_file}."
            yield Finding("disk space", "failed", detail)
        else:
            yield Finding("disk space", "ok", f"{folder} has {free_gb:,.0f} GB free, quotas aside.")


def _probe_command(plan: Plan, out: Path, compute: ComputeSettings) -> list[str]:
    return [
        *(sys.executable, "-m", "maskmill", "probe", str(out)),
        *(f"--folder={folder}" for folder in _output_folders(plan)),
        f"--devices={compute.devices}",
        f"--nodes={compute.nodes}",
        f"--accelerator={compute.accelerator}",
    ]


def _collect_probe_findings(out: Path, ranks: int, advice: str) -> list[Finding]:
    """Read the findings that the probe's ranks wrote to the folder `out`, and delete the folder.

    For each check, only the distinct findings with its worst status are returned.
    ranks: the number of ranks that should have reported.
    advice: where to look, for the finding that says that the job itself failed.
    """
    files = sorted(out.glob("rank-*.json"))
    findings: list[Finding] = []
    for path in files:
        findings += [Finding(**fields) for fields in read_json(path, "doctor")["findings"]]
    shutil.rmtree(out, ignore_errors=True)

    local_findings = [finding for finding in findings if finding.check != "all-reduce"]
    if any(finding.status == "failed" for finding in local_findings):
        findings = local_findings  # After such a failure the all-reduce is never tried.
    elif len(files) < ranks or not Verdict(tuple(findings)).passed:
        detail = f"{len(files)} of {ranks} rank(s) reported. {advice}"
        findings.append(Finding("job", "failed", detail))

    worst: dict[str, int] = {}
    for finding in findings:
        worst[finding.check] = max(worst.get(finding.check, 0), _SEVERITY[finding.status])
    distinct = dict.fromkeys(findings)
    return [finding for finding in distinct if _SEVERITY[finding.status] == worst[finding.check]]


class SiteCheck:
    """The Slurm job that probes a site's compute nodes, and the file that records its verdict."""

    def __init__(self, plan: Plan, nodes: int, devices: int) -> None:
        self._plan = plan
        self._compute = ComputeSettings(devices, devices, accelerator="cuda", nodes=nodes)
        # A verdict holds until torch's version or one of these settings changes.
        settings = plan.site.model_dump_json(
            include={"partition", "gpu_type", "constraint", "setup"}
        )
        digest = hashlib.sha256(f"{settings} {version('torch')}".encode()).hexdigest()[:10]
        self._folder = (plan.paths.results / "logs" / "doctor").absolute()
        self._verdict_file = self._folder / f"site-{digest}.json"
        prefix = slurm.job_name_prefix(plan.paths.results)
        self._job_name = f"{prefix}-doctor-{digest}-{nodes}x{devices}"
        self._probe_folder = self._folder / self._job_name

    @classmethod
    def for_study(cls, plan: Plan) -> "SiteCheck":
        """Ask for two nodes or two GPUs only if the study does, as a site may allow just one."""
        receipts = (*plan.jobs, *map(plan.paths.receipt, plan.runs))
        computes = [plan.compute(receipt) for receipt in receipts]
        nodes, devices = max((compute.nodes, compute.devices) for compute in computes)
        return cls(plan, min(2, nodes), min(2, devices))

    @classmethod
    def for_site(cls, plan: Plan) -> "SiteCheck":
        """Ask for two nodes and two GPUs if the site has them, whatever the study needs."""
        nodes = 2 if len(slurm.healthy_nodes(plan.site.partition)) > 1 else 1
        return cls(plan, nodes, min(2, nodes * plan.site.gpus_per_node))

    def has_passed(self) -> bool:
        """Return whether the site has already passed a check at least as large as this one."""
        if not self._verdict_file.exists() or is_invalid_json(self._verdict_file):
            return False
        saved = read_json(self._verdict_file, "doctor")
        return saved["passed"] and saved["layout"] >= [self._compute.nodes, self._compute.devices]

    def find_job(self, jobs: list[slurm.SlurmJob]) -> str | None:
        """Return the id of this check's job, if an earlier command has queued it."""
        return next((job.id for job in jobs if job.alive and job.name == self._job_name), None)

    def submit(self) -> subprocess.CompletedProcess[str]:
        """Queue the job, and return the outcome of sbatch."""
        site = self._plan.site
        self._folder.mkdir(parents=True, exist_ok=True)
        request = training_request(site, self._compute)
        request["runtime"] = min(site.minutes, _PROBE_MINUTES)
        options = [o for o in sbatch_options(request, site.exclude) if not o.startswith("--signal")]
        probe = _probe_command(self._plan, self._probe_folder, self._compute)
        command = [*srun(site, self._compute), *probe, "--srun"]
        shutil.rmtree(self._probe_folder, ignore_errors=True)
        script = f"{setup_lines(site)}\n{shlex.join(command)}"
        return slurm.run_command(
            "sbatch",
            "--parsable",
            *options,
            f"--job-name={self._job_name}",
            "--comment=doctor",
            f"--output={self._folder}/%j.log",
            "--no-requeue",
            "--export=ALL",
            f"--wrap=exec bash -c {shlex.quote(script)}",
        )

    def _save_verdict(self, *job_findings: Finding) -> Verdict:
        verdict = Verdict(
            (*job_findings, *_disk_findings(self._plan), *_queue_findings(self._plan))
        )
        layout = [self._compute.nodes, self._compute.devices]
        write_json(self._verdict_file, "doctor", verdict.as_json() | {"layout": layout})
        return verdict

    def record_refusal(self, refusal: str) -> Verdict:
        """Save and return the verdict for a job that sbatch refused with the message `refusal`."""
        detail = f"Slurm refused it: {' '.join(refusal.split())}. Change {self._plan.site_file}."
        return self._save_verdict(Finding("job", "failed", detail))

    def record_end(self, job_id: str, state: str) -> Verdict:
        """Save and return the verdict for a job that has ended in the Slurm `state`."""
        advice = f"Slurm job {job_id} ended as {state}. See {self._folder / job_id}.log."
        findings = _collect_probe_findings(self._probe_folder, self._compute.devices, advice)
        return self._save_verdict(*findings)


class SiteCheckRunner:
    """Takes a `SiteCheck` from submission to verdict, without ever waiting for Slurm."""

    def __init__(self, check: SiteCheck) -> None:
        self._check = check
        self.job_id: str | None = None

    def advance(self, queue: list[slurm.SlurmJob], has_room: bool = True) -> Verdict | None:
        """Submit the job or look at its state. Return the verdict, or None if there is none yet.

        queue: the jobs that Slurm lists now. A job that is submitted here is appended to it.
        has_room: whether the site's `max_jobs` allows one more job.
        """
        self.job_id = self.job_id or self._check.find_job(queue)
        if self.job_id:
            state = slurm.state_in(queue, self.job_id)
            if state in slurm.INFRASTRUCTURE_FAILURES:
                self.job_id = None  # The next call submits it again.
            elif state in (*slurm.ENDED, slurm.FORGOTTEN):
                return self._check.record_end(self.job_id, state)
        elif has_room:
            sbatch = self._check.submit()
            if sbatch.returncode == 0:
                self.job_id = slurm.submitted_job_id(sbatch)
                queue.append(slurm.SlurmJob(self.job_id, "PENDING", "", "doctor"))
            elif not slurm.is_transient(sbatch.stderr):
                return self._check.record_refusal(sbatch.stderr)
        return None


def _examine_this_machine(plan: Plan) -> Verdict:
    gpus = len(visible_gpus())
    devices = 1 if gpus == 1 else 2
    compute = ComputeSettings(devices, accelerator="cuda" if gpus else "cpu")
    out = plan.paths.results.absolute() / "logs" / "doctor" / uuid.uuid4().hex[:8]
    out.mkdir(parents=True)
    log = out.with_name("here.log")
    with log.open("w") as file:
        subprocess.run(_probe_command(plan, out, compute), stdout=file, stderr=file, check=False)
    findings = _collect_probe_findings(out, compute.devices, f"See {log}.")
    return Verdict((*findings, *_disk_findings(plan)))


def examine(plan: Plan, here: bool) -> Verdict:
    """Check the site and wait for the verdict. With `here` or without Slurm, check this machine."""
    if here or not shutil.which("sbatch"):
        return _examine_this_machine(plan)
    runner = SiteCheckRunner(SiteCheck.for_site(plan))
    prefix = slurm.job_name_prefix(plan.paths.results)
    queue = slurm.jobs(prefix)
    if queue is None:
        detail = "Slurm does not answer. Run this on a login node, or add --here."
        return Verdict((Finding("queue", "failed", detail),))

    last_message = None
    while True:
        if queue is not None and (verdict := runner.advance(queue)):
            return verdict
        awaited = f"Slurm job {runner.job_id}" if runner.job_id else "the queue"
        message = f"Waiting for {awaited}."
        if message != last_message:
            print(message, file=sys.stderr)
            last_message = message
        time.sleep(min(5, plan.site.poll_seconds))
        queue = slurm.jobs(prefix)
