"""Checking a site: its limits and disks from here, and its compute nodes with one small job."""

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

from maskmill.cluster import slurm
from maskmill.cluster.findings import Finding, Verdict
from maskmill.cluster.limits import queue_limits
from maskmill.cluster.requests import sbatch_options, setup_lines, srun, training_request
from maskmill.files import is_cut_json, nearest_existing, read_json, write_json
from maskmill.planning.hardware import visible_gpus
from maskmill.planning.plan import Plan
from maskmill.settings import ComputeSettings

_JOB_MINUTES = 10  # It takes about one, but a first import from a shared disk can be slow.
_LEAST_FREE_GB = 1
_WORST_FIRST = ("failed", "warning", "ok")


def _queue(plan: Plan) -> Iterator[Finding]:
    site, limits = plan.site, queue_limits(plan.site)
    if limits.minutes and site.minutes > limits.minutes:
        told = f"a job may take {limits.minutes} minutes, and time_limit asks for {site.minutes}."
        yield Finding("queue", "failed", f"{told} Lower it in {plan.site_file}.")
    elif limits.minutes:
        yield Finding("queue", "ok", f"a job may take {limits.minutes} minutes.")
    if limits.jobs and not 0 < (site.max_jobs or 0) <= limits.jobs:
        told = f"you may have {limits.jobs} job(s) at once. The others wait in Snakemake."
        yield Finding("queue", "warning", f"{told} `max_jobs: {limits.jobs}` spares the refusals.")
    else:
        told = (
            f"you may have {limits.jobs} job(s) at once."
            if limits.jobs
            else "Slurm names no limit on your number of jobs."
        )
        yield Finding("queue", "ok", told)


def _folders(plan: Plan) -> list[Path]:
    return [plan.paths.results.absolute(), plan.paths.cache.absolute()]


def _free_space(plan: Plan) -> Iterator[Finding]:
    for folder in _folders(plan):
        free = shutil.disk_usage(nearest_existing(folder)).free / 1e9
        if free < _LEAST_FREE_GB:
            told = f"{folder} has {free:.2f} GB free. Name another folder in {plan.site_file}."
            yield Finding("disk space", "failed", told)
        else:
            yield Finding("disk space", "ok", f"{folder} has {free:,.0f} GB free, quotas aside.")


def _probe_command(plan: Plan, out: Path, compute: ComputeSettings) -> list[str]:
    return [
        *(sys.executable, "-m", "maskmill", "probe", str(out)),
        *(f"--folder={folder}" for folder in _folders(plan)),
        *(f"--devices={compute.devices}", f"--nodes={compute.nodes}"),
        f"--accelerator={compute.accelerator}",
    ]


def _of_ranks(out: Path, ranks: int, ending: str) -> list[Finding]:
    """Gather what the ranks wrote. Of each check, the worst findings stand for all."""
    files = sorted(out.glob("rank-*.json"))
    found = [Finding(**each) for path in files for each in read_json(path, "doctor")["findings"]]
    shutil.rmtree(out, ignore_errors=True)
    if any(each.status == "failed" and each.check != "all-reduce" for each in found):
        found = [each for each in found if each.check != "all-reduce"]  # It was never tried.
    elif len(files) < ranks or not Verdict(tuple(found)).passed:
        found.append(
            Finding("job", "failed", f"{len(files)} of {ranks} rank(s) reported. {ending}")
        )
    worst = {
        each.check: each.status
        for each in sorted(found, key=lambda each: -_WORST_FIRST.index(each.status))
    }
    return [each for each in dict.fromkeys(found) if each.status == worst[each.check]]


class Checkup:
    """The doctor's job for one site, and the record that it has passed."""

    def __init__(self, plan: Plan, nodes: int, devices: int) -> None:
        self._plan, site = plan, plan.site
        self._compute = ComputeSettings(devices, devices, accelerator="cuda", nodes=nodes)
        decisive = site.model_dump_json(include={"partition", "gpu_type", "constraint", "setup"})
        digest = hashlib.sha256(f"{decisive} {version('torch')}".encode()).hexdigest()[:10]
        self._folder = (plan.paths.results / "logs" / "doctor").absolute()
        self._record = self._folder / f"site-{digest}.json"
        self._name = f"{slurm.tag(plan.paths.results)}-doctor-{digest}-{nodes}x{devices}"

    @classmethod
    def for_study(cls, plan: Plan) -> "Checkup":
        """With two nodes or two GPUs only if the study needs them: a site may allow no more."""
        receipts = (*plan.jobs, *map(plan.paths.receipt, plan.runs))
        computes = [plan.compute(receipt) for receipt in receipts]
        nodes, devices = max((each.nodes, each.devices) for each in computes)
        return cls(plan, min(2, nodes), min(2, devices))

    @classmethod
    def for_site(cls, plan: Plan) -> "Checkup":
        nodes = 2 if len(slurm.healthy_nodes(plan.site.partition)) > 1 else 1
        return cls(plan, nodes, min(2, nodes * plan.site.gpus_per_node))

    def has_passed(self) -> bool:
        if not self._record.exists() or is_cut_json(self._record):
            return False
        known = read_json(self._record, "doctor")
        return known["passed"] and known["layout"] >= [self._compute.nodes, self._compute.devices]

    def find(self, jobs: list[slurm.Job]) -> str | None:
        """Return the job's id, if an earlier command has queued it."""
        return next((job.id for job in jobs if job.alive and job.name == self._name), None)

    def submit(self) -> subprocess.CompletedProcess[str]:
        """What sbatch prints is the job's id."""
        site, compute = self._plan.site, self._compute
        self._folder.mkdir(parents=True, exist_ok=True)
        request = training_request(site, compute) | {"runtime": min(site.minutes, _JOB_MINUTES)}
        options = [o for o in sbatch_options(request, site.exclude) if not o.startswith("--signal")]
        command = [*srun(site, compute), *_probe_command(self._plan, self._out, compute), "--srun"]
        shutil.rmtree(self._out, ignore_errors=True)
        script = f"{setup_lines(site)}\n{shlex.join(command)}"
        return slurm.ask(
            *("sbatch", "--parsable", *options, f"--job-name={self._name}", "--comment=doctor"),
            *(f"--output={self._folder}/%j.log", "--no-requeue", "--export=ALL"),
            f"--wrap=exec bash -c {shlex.quote(script)}",
        )

    @property
    def _out(self) -> Path:
        return self._folder / self._name

    def _recorded(self, *of_job: Finding) -> Verdict:
        verdict = Verdict((*of_job, *_free_space(self._plan), *_queue(self._plan)))
        layout = [self._compute.nodes, self._compute.devices]
        write_json(self._record, "doctor", verdict.as_json() | {"layout": layout})
        return verdict

    def refused(self, refusal: str) -> Verdict:
        told = f"Slurm refused it: {' '.join(refusal.split())}. Change {self._plan.site_file}."
        return self._recorded(Finding("job", "failed", told))

    def ended(self, job_id: str, state: str) -> Verdict:
        ending = f"Slurm job {job_id} ended as {state}. See {self._folder / job_id}.log."
        return self._recorded(*_of_ranks(self._out, self._compute.devices, ending))


class Visit:
    """Takes a checkup from submission to verdict, one look at the queue at a time."""

    def __init__(self, checkup: Checkup) -> None:
        self._checkup = checkup
        self.job: str | None = None

    def advance(self, known: list[slurm.Job], has_room: bool = True) -> Verdict | None:
        """A job that this submits is added to `known`."""
        self.job = self.job or self._checkup.find(known)
        if self.job:
            state = next((job.state for job in known if job.id == self.job), slurm.FORGOTTEN)
            if state in slurm.BLAMELESS:
                self.job = None
            elif state in (*slurm.ENDED, slurm.FORGOTTEN):
                return self._checkup.ended(self.job, state)
        elif has_room:
            if not (done := self._checkup.submit()).returncode:
                self.job = done.stdout.strip().partition(";")[0]
                known.append(slurm.Job(self.job, "PENDING", "", "doctor"))
            elif not slurm.is_passing(done.stderr):
                return self._checkup.refused(done.stderr)
        return None


def _examine_this_machine(plan: Plan) -> Verdict:
    gpus = len(visible_gpus())
    compute = ComputeSettings(1 if gpus == 1 else 2, accelerator="cuda" if gpus else "cpu")
    out = plan.paths.results.absolute() / "logs" / "doctor" / uuid.uuid4().hex[:8]
    out.mkdir(parents=True)
    with (log := out.with_name("here.log")).open("w") as file:
        subprocess.run(_probe_command(plan, out, compute), stdout=file, stderr=file, check=False)
    return Verdict((*_of_ranks(out, compute.devices, f"See {log}."), *_free_space(plan)))


def examine(plan: Plan, here: bool) -> Verdict:
    """Check the site, or with `here` or without Slurm, this machine."""
    if here or not shutil.which("sbatch"):
        return _examine_this_machine(plan)
    visit, told = Visit(Checkup.for_site(plan)), None
    if (known := slurm.jobs(slurm.tag(plan.paths.results))) is None:
        detail = "Slurm does not answer. Run this on a login node, or add --here."
        return Verdict((Finding("queue", "failed", detail),))
    while known is None or not (verdict := visit.advance(known)):
        news = f"Waiting for Slurm job {visit.job}." if visit.job else "Waiting for the queue."
        if news != told:
            print(told := news, file=sys.stderr)
        time.sleep(min(5, plan.site.poll_seconds))
        known = slurm.jobs(slurm.tag(plan.paths.results))
    return verdict
