"""A real Slurm with two nodes, in namespaces of its own. It needs root and Debian's packages."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import ROOT, Workspace, write_study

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
pretrain: {{steps: {steps}, devices: {devices}}}
tasks: {{pairs: null, questions: null}}
grid: {{strategies: [span], rates: {rates}, finetune_seeds: [0]}}
compute:
  accelerator: auto
  workers: 1
  checkpoint_minutes: 0.03
  loggers: [{{path: brake.Brake, arguments: {{path: brake}}}}]
"""


class Cluster(Workspace):
    def __init__(self, folder, state):
        super().__init__(folder)
        # The script enters the cluster's mounts but not its working folder, so we go there again.
        self._prefix, self.started = [SCRIPT, "exec", state, "env", f"--chdir={folder}"], []
        tests = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        self.without_pretence = os.environ | {"PYTHONPATH": tests}
        self.env = os.environ | {"PYTHONPATH": f"{SCRIPT.with_name('pretended_gpus')}:{tests}"}
        self.site()

    def site(self, limit="30m", more=""):
        (self.folder / "slurm/site.yaml").write_text(SITE.format(limit=limit) + more)

    def study(self, steps, devices, rates=(0.15,), more=""):
        text = STUDY.format(steps=steps, devices=devices, rates=list(rates))
        write_study(self.folder, text + more)

    def start(self, *command):
        """In the cluster. What it prints goes to the file that is its `log`."""
        log = self.folder / f"printed-{len(self.started)}.txt"
        with log.open("w") as file:
            options = {"cwd": self.folder, "env": self.env, "stdout": file, "stderr": file}
            self.started.append(subprocess.Popen([*self._prefix, *map(str, command)], **options))
        self.started[-1].log = log
        return self.started[-1]

    def run(self, *command, code=0):
        process = self.start(*command)
        assert process.wait(timeout=900) == code, process.log.read_text()
        return process.log.read_text()

    def on_slurm(self, *config):
        profile = ("--profile", "slurm", "--config", "study=study.yaml", *config)
        return (sys.executable, "-m", "snakemake", *profile)

    def maskmill(self, *arguments, **options):
        return self.run(sys.executable, "-m", "maskmill", *arguments, **options)

    def pretraining(self):
        return json.loads(self.maskmill("status", "study.yaml", "--json"))["runs"][0]

    def jobs_seen(self, fields="%k"):
        listed = self.run("squeue", "--states=all", "--noheader", "--sort=i", f"--format={fields}")
        return listed.splitlines()

    def until(self, condition, seconds=300):
        end = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < end, "\n".join(p.log.read_text() for p in self.started[:3])
            time.sleep(0.5)
        return found

    def training(self, after=(0, 0)):
        """(process, step), once a process other than that of `after` has trained for a while."""

        def leader():
            path = self.folder / "brake.at"
            return tuple(map(int, path.read_text().split())) if path.exists() else (after[0], 0)

        first = self.until(lambda: (now := leader())[0] != after[0] and now)
        return self.until(lambda: (now := leader())[1] >= first[1] + 12 and now)

    def preempt(self):
        self.run("srun", "--partition=urgent", "--nodes=2", "--gres=gpu:2", "true")

    def outcome(self, results="results"):
        """The scores, and the checksums of all weights."""
        runs = sorted((self.folder / results).glob("runs/*/result.json"))
        weights = [json.loads(path.read_text()).get("weights_sha256") for path in runs]
        assert (self.folder / results / "study/report.html").exists()
        return (self.folder / results / "study/scores.csv").read_text(), weights

    def run_log(self):
        return next(self.folder.glob("results/runs/span-0.15-p0-??????????/log.txt")).read_text()


@pytest.fixture
def cluster(tmp_path, request):
    """A test may give the script's settings as the fixture's parameter."""
    settings = {"GPUS": "2"} | getattr(request, "param", {})
    if "ACCOUNTING" in settings and not shutil.which("slurmdbd", path="/usr/sbin"):
        pytest.skip("limits need slurmdbd and mariadb-server")
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("a test cluster needs root and Slurm: see the head of local-slurm.sh")
    with tempfile.TemporaryDirectory(dir="/tmp") as state:  # A socket's path must be short.
        subprocess.run([SCRIPT, "start", state], env=os.environ | settings, check=True)
        running = Cluster(tmp_path, state)
        try:
            yield running
        finally:
            for process in running.started:
                process.kill()
                process.wait()
            subprocess.run([SCRIPT, "stop", state], check=True)
