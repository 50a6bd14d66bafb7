"""A real Slurm with two nodes, in namespaces of its own. It needs root and Debian's packages."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from helpers import ROOT, STUDIES, Workspace, write_study
from runs import build

from maskmill.planning.plan import Plan
from maskmill.study.notebooks import SHIPPED

SCRIPT = Path(__file__).with_name("local-slurm.sh")
SITE = """
partition: main
cpu_partition: main
gpus_per_node: 1
cpus_per_gpu: 2
memory_gb_per_gpu: 2
time_limit: {limit}
poll_seconds: 1
setup: ['export FROM_SETUP="${{HOME}} it ran"', 'echo "$FROM_SETUP" > setup.txt',
        '[ ! -e "broken-$SLURMD_NODENAME" ] || exit 1']
cache: scratch
"""
STUDY = """
model: {{dropout: 0.1}}
pretrain: {{steps: {steps}, devices: {devices}, literal_rates: true}}
tasks: {{pairs: null, questions: null}}
grid: {{strategies: [span], rates: {rates}, finetune_seeds: [0]}}
compute:
  accelerator: auto
  workers: 1
  checkpoint_minutes: 0.03
  loggers: [{{path: brake.Brake, arguments: {{path: brake}}}}]
"""
NO_NOTEBOOKS = f"\nnotebooks: {json.dumps(dict.fromkeys(SHIPPED))}"


class Cluster(Workspace):
    """A workspace whose commands run inside the test cluster."""

    def __init__(self, folder, state):
        super().__init__(folder)
        # The script enters the cluster's mounts but not its working folder, so we go there again.
        self._prefix = [SCRIPT, "exec", state, "env", f"--chdir={folder}"]
        self.started = []
        tests = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        self.env_without_fake_gpus = os.environ | {"PYTHONPATH": tests}
        self.env = os.environ | {"PYTHONPATH": f"{SCRIPT.with_name('pretended_gpus')}:{tests}"}
        self.env["STAND_IN"] = "probe"  # the commands that are replaced by those of stand_ins.py
        self.site()
        self._earlier_jobs = len(self._all_jobs("%i"))  # Other tests have used this cluster.

    def site(self, limit="30m", more=""):
        (self.folder / "slurm/site.yaml").write_text(SITE.format(limit=limit) + more)

    def study(self, steps, devices, rates=(0.15,), more=""):
        text = STUDY.format(steps=steps, devices=devices, rates=list(rates))
        write_study(self.folder, text + more + NO_NOTEBOOKS)

    def plan(self, **config):
        config = {"results": self.folder / "results", "cache": self.folder / "scratch"} | config
        return Plan.from_config({"study": self.folder / "study.yaml"} | config, STUDIES)

    def pretraining_only(self, stand_in=True):
        """Prepare the study's data here, and return the targets that pretrain its models."""
        plan = build(self.plan())
        if stand_in:
            self.env["STAND_IN"] = "probe train"
        runs = (run for run in plan.runs if not hasattr(run, "parent"))
        return [f"results/runs/{run.name}/receipt" for run in runs]

    def wrap_commands(self, before):
        """Put Slurm's commands in scripts, as many sites do, which run the shell code `before`."""
        (self.folder / "bin").mkdir(exist_ok=True)
        for name in ("sbatch", "squeue", "sinfo", "scontrol", "sacctmgr"):
            script = self.folder / "bin" / name
            script.write_text(f'#!/bin/sh\n{before}\nexec {shutil.which(name)} "$@"\n')
            script.chmod(0o755)

    def start(self, *command):
        """Start a command in the cluster. Its output goes to the file at the process's `.log`."""
        log = self.folder / f"printed-{len(self.started)}.txt"
        with log.open("w") as file:
            options = {"cwd": self.folder, "env": self.env, "stdout": file, "stderr": file}
            process = subprocess.Popen([*self._prefix, *map(str, command)], **options)
        process.log = log
        self.started.append(process)
        return process

    def run(self, *command, code=0):
        """Run a command in the cluster, assert its exit code, and return its output."""
        process = self.start(*command)
        assert process.wait(timeout=900) == code, process.log.read_text()
        return process.log.read_text()

    def on_slurm(self, *config, targets=()):
        """Return the command that runs the study on Slurm, with further --config values."""
        profile = (*targets, "--profile", "slurm", "--config", "study=study.yaml", *config)
        return (*self.as_user(), sys.executable, "-m", "snakemake", *profile)

    def as_user(self):
        """Return the prefix for a command of the user's, whose shell has filters for squeue."""
        path = f"PATH={self.folder / 'bin'}:{os.environ['PATH']}"
        return ("env", path, "SQUEUE_PARTITION=urgent", "SINFO_PARTITION=urgent")

    def maskmill(self, *arguments, **options):
        return self.run(*self.as_user(), sys.executable, "-m", "maskmill", *arguments, **options)

    def pretraining(self):
        """Return what `maskmill status` says about the first pretraining run."""
        return json.loads(self.maskmill("status", "study.yaml", "--json"))["runs"][0]

    def _all_jobs(self, fields):
        listed = self.run("squeue", "--states=all", "--noheader", "--sort=i", f"--format={fields}")
        return listed.splitlines()

    def jobs_seen(self, fields="%k"):
        """Return a line of squeue for each job of this test, oldest first. %k is its comment."""
        return self._all_jobs(fields)[self._earlier_jobs :]

    def until_idle(self, seconds=300):
        self.until(lambda: not self.run("squeue", "--noheader"), seconds)

    def until(self, condition, seconds=300):
        """Wait until `condition()` is true, and return its value."""
        end = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < end, "\n".join(p.log.read_text() for p in self.started[1:4])
            time.sleep(0.5)
        return found

    def wait_for_training(self, after=(0, 0)):
        """Wait until a new process has trained for 4 steps, and return its (pid, step).

        after: an earlier result of this method, whose process does not count as new.
        """
        old_pid = after[0]

        def position():
            path = self.folder / "brake.at"
            return tuple(map(int, path.read_text().split())) if path.exists() else (old_pid, 0)

        def position_of_new_process():
            pid, step = position()
            return (pid, step) if pid != old_pid else None

        _, first_step = self.until(position_of_new_process)

        def position_after_4_steps():
            pid, step = position()
            return (pid, step) if step >= first_step + 4 else None

        return self.until(position_after_4_steps)

    def preempt(self):
        """Run an urgent job that needs both nodes, which pre-empts what runs on them."""
        self.run("srun", "--partition=urgent", "--nodes=2", "--gres=gpu:2", "true")

    def outcome(self, results="results"):
        """Return the text of scores.csv, and the checksums of all weights."""
        runs = sorted((self.folder / results).glob("runs/*/result.json"))
        weights = [json.loads(path.read_text()).get("weights_sha256") for path in runs]
        assert (self.folder / results / "study/report.html").exists()
        return (self.folder / results / "study/scores.csv").read_text(), weights

    def run_log(self):
        return next(self.folder.glob("results/runs/span-0.15-p0-??????????/log.txt")).read_text()


@contextmanager
def running_slurm(**settings):
    """Start a cluster with these settings of local-slurm.sh, and yield its folder."""
    if "ACCOUNTING" in settings and not shutil.which("slurmdbd", path="/usr/sbin"):
        pytest.skip("limits need slurmdbd and mariadb-server")
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("a test cluster needs root and Slurm: see the head of local-slurm.sh")
    with tempfile.TemporaryDirectory(dir="/tmp") as state:  # A socket's path must be short.
        subprocess.run([SCRIPT, "start", state], env=os.environ | settings, check=True)
        try:
            yield state
        finally:
            subprocess.run([SCRIPT, "stop", state], check=True)


@pytest.fixture(scope="session")
def shared_slurm():
    with running_slurm(GPUS="2") as state:
        yield state


@pytest.fixture
def cluster(tmp_path, request):
    """A workspace in the shared cluster. With settings as its parameter, it has one of its own."""
    settings = getattr(request, "param", None)
    with ExitStack() as stack:
        if settings:
            state = stack.enter_context(running_slurm(GPUS="2", **settings))
        else:
            state = request.getfixturevalue("shared_slurm")
        running = Cluster(tmp_path, state)
        yield running
        for process in running.started:
            process.kill()
            process.wait()
        running.run("scancel", "--user=root")
        running.until_idle()
        defaults = ("MaxTime=UNLIMITED", "PreemptMode=REQUEUE", "State=UP")
        running.run("scontrol", "update", "PartitionName=main", *defaults)
        running.start("scontrol", "update", "NodeName=node2", "State=RESUME").wait()
