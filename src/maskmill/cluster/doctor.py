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
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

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


@dataclass(frozen=True)
class Finding:
    """The result of one check, such as "disk space", with a sentence for the user."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


@dataclass(frozen=True)
class Verdict:
    """All findings about a site. The site has passed if none of them failed."""

    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, "findings": [asdict(finding) for finding in self.findings]}

    def __str__(self) -> str:
        return "\n".join(f"{f.status:<8}{f.check:<14}{f.detail}" for f in self.findings)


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
        self.job_id: str | None = None
        self._compute = ComputeSettings(devices, devices, accelerator="cuda", nodes=nodes)
        # A verdict holds until torch's version or one of these settings changes.
        keys = {"partition", "gpu_type", "constraint", "sbatch", "setup"}
        settings = plan.site.model_dump_json(include=keys)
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

    def _submit(self) -> str:
        site = self._plan.site
        self._folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self._probe_folder, ignore_errors=True)
        request = training_request(site, self._compute)
        request["runtime"] = min(site.minutes, _PROBE_MINUTES)
        options = [o for o in sbatch_options(request, site.exclude) if not o.startswith("--signal")]
        options += [f"--job-name={self._job_name}", "--comment=doctor", "--no-requeue"]
        options.append(f"--output={self._folder}/%j.log")
        probe = _probe_command(self._plan, self._probe_folder, self._compute)
        command = shlex.join([*srun(site, self._compute), *probe, "--srun"])
        script = f"{setup_lines(site)}\n{command}"
        return slurm.submit(options, f"exec bash -c {shlex.quote(script)}")

    def _save_verdict(self, *of_job: Finding) -> Verdict:
        verdict = Verdict((*of_job, *_disk_findings(self._plan), *_queue_findings(self._plan)))
        layout = [self._compute.nodes, self._compute.devices]
        write_json(self._verdict_file, "doctor", verdict.as_json() | {"layout": layout})
        return verdict

    def advance(self, queue: list[slurm.SlurmJob], has_room: bool = True) -> Verdict | None:
        """Submit the job or look at its state. Return the verdict, or None if there is none yet.

        queue: the jobs that Slurm lists now. A job that is submitted here is appended to it.
        has_room: whether the site's `max_jobs` allows one more job.
        """
        queued_earlier = (job.id for job in queue if job.alive and job.name == self._job_name)
        self.job_id = self.job_id or next(queued_earlier, None)
        if self.job_id:
            job = slurm.find(queue, self.job_id)
            if job.state in slurm.INFRASTRUCTURE_FAILURES:
                self.job_id = None  # The next call submits it again.
            elif not job.alive:
                advice = (
                    f"Slurm job {job.id} ended as {job.state}. See {self._folder / job.id}.log."
                )
                found = _collect_probe_findings(self._probe_folder, self._compute.devices, advice)
                return self._save_verdict(*found)
        elif has_room:
            try:
                self.job_id = self._submit()
                queue.append(slurm.SlurmJob(self.job_id, "PENDING"))
            except slurm.Refused as refusal:
                if not refusal.is_transient:
                    detail = f"Slurm refused it: {refusal}. Change {self._plan.site_file}."
                    return self._save_verdict(Finding("job", "failed", detail))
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
    check = SiteCheck.for_site(plan)
    prefix = slurm.job_name_prefix(plan.paths.results)
    queue = slurm.jobs(prefix)
    if queue is None:
        detail = "Slurm does not answer. Run this on a login node, or add --here."
        return Verdict((Finding("queue", "failed", detail),))

    last_message = None
    while True:
        if queue is not None and (verdict := check.advance(queue)):
            return verdict
        job = slurm.find(queue or [], check.job_id or "")
        awaited = f"Slurm job {job.id}" if job.id else "the queue"
        message = f"Waiting for {awaited}{f' ({job.reason})' if job.reason else ''}."
        if message != last_message:
            print(message, file=sys.stderr)
            last_message = message
        time.sleep(min(5, plan.site.poll_seconds))
        queue = slurm.jobs(prefix)
