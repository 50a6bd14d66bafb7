"""What is submitted and when, against a mock of Slurm's commands."""

import json
import resource
import subprocess
import sys

import pytest
from helpers import STUDIES, maskmill, write_study

from maskmill.cluster import driver
from maskmill.cluster.attempts import SUCCESSOR_VARIABLE
from maskmill.cluster.limits import Limits, queue_limits
from maskmill.cluster.policy import SubmissionPolicy
from maskmill.cluster.requests import Requests, asks_for_gpus, sbatch_options, training_request
from maskmill.console.messages import cause_in
from maskmill.core import slurm
from maskmill.core.settings import ComputeSettings
from maskmill.planning.plan import Plan
from maskmill.runs.launch import own_gpus
from maskmill.study.site import Site

LIMIT = "sbatch: error: QOSMaxSubmitJobPerUserLimit"


@pytest.fixture
def answers(monkeypatch):
    """Mock Slurm's commands. Return a dict in which a test sets their answers.

    A key lists words that must all occur in the command. A value is the command's output, a tuple
    with its error message, or a function that returns either. Other commands print nothing.
    """
    known = {}

    def find_answer(command_line):
        for key, answer in known.items():
            if all(word in command_line for word in key.split()):
                return answer() if callable(answer) else answer
        return ""

    def run_command(*command):
        answer = find_answer(" ".join(command))
        if isinstance(answer, tuple):
            return subprocess.CompletedProcess(command, 1, "", answer[0])
        return subprocess.CompletedProcess(command, 0, answer, "")

    monkeypatch.setattr(slurm, "run_command", run_command)
    return known


def plan_of(tmp_path, site="attempts: 3", study="paper"):
    (tmp_path / "site.yaml").write_text(site)
    config = {"study": study, "site": tmp_path / "site.yaml", "results": tmp_path, "slurm": True}
    return Plan.from_config(config, STUDIES)


def first_job(plan):
    """Return a new policy, and the output of the first job, which is registered with it."""
    policy = SubmissionPolicy(plan)
    output = str(plan.paths.receipt(plan.runs[0]))
    policy.register(output)
    return policy, output


def test_attempts_are_counted_across_drivers_and_afresh_for_a_typed_command(
    tmp_path, answers, monkeypatch
):
    plan = plan_of(tmp_path)
    reasons = []
    monkeypatch.setenv(SUCCESSOR_VARIABLE, "1")
    for job in "1234":  # Each driver ends before its job does.
        policy, output = first_job(plan)
        reasons.append(policy.reason_to_give_up(output, {}, []))
        if not reasons[-1]:
            policy.record_submission(output, job)
    assert reasons == [
        None,
        None,
        None,
        "It has made no progress in 3 attempts, and is not retried.",
    ]
    monkeypatch.delenv(SUCCESSOR_VARIABLE)
    assert first_job(plan)[0].reason_to_give_up(output, {}, []) is None


def test_a_failure_brings_a_pause_and_other_nodes_if_there_are_enough(tmp_path, answers):
    answers |= {"squeue %N": "n[1-2]", "hostnames n[1-2]": "n1\nn2\n", "hostnames n9": "n9\n"}
    answers["sinfo"] = "n1 idle a*\nn2 idle a*\nn3 alloc a*\nn4 drain a*\nn5 idle b\nn9 idle a*\n"
    policy, output = first_job(plan_of(tmp_path, "exclude: [n9]"))
    assert policy.may_submit(output, {}, [])
    assert policy.record_failure(output, "7", "FAILED")[0]
    assert not policy.may_submit(output, {}, [])
    assert policy.nodes_to_exclude(output, {"nodes": 1}) == {"n1", "n2", "n9"}
    assert policy.nodes_to_exclude(output, {"nodes": 2}) == {"n9"}


def test_max_jobs_counts_only_what_is_alive(tmp_path, answers):
    policy, output = first_job(plan_of(tmp_path, "max_jobs: 2"))
    jobs = [slurm.SlurmJob("1", state, "", "") for state in ("COMPLETED", "RUNNING", "PENDING")]
    assert [policy.may_submit(output, {}, jobs[:n]) for n in (2, 3)] == [True, False]


@pytest.mark.parametrize("typed", ["a1,b[2-3]", "a1, b[2-3]", "a1 b[2-3]", ["a1", "b[2-3]"]])
def test_excluded_nodes_however_they_are_typed(typed):
    assert Site(exclude=typed).exclude == "a1,b[2-3]"


@pytest.mark.parametrize("gpu_type", ["a100", "v100-32", "nvidia_a100-sxm4-80gb", "a100_3g.20gb"])
def test_every_gpu_type_is_asked_for(gpu_type):
    request = training_request(Site(gpu_type=gpu_type), ComputeSettings(devices=4))
    assert f"--gres=gpu:{gpu_type}:4" in sbatch_options(request)
    assert asks_for_gpus(request)


def test_a_job_that_asks_for_gpus_is_told_to_use_them(tmp_path):
    plan = plan_of(tmp_path, study=write_study(tmp_path, "compute: {accelerator: auto}"))
    assert "--accelerator=cuda" in plan.compute_flags(plan.paths.receipt(plan.runs[0]))
    assert Requests(plan).accelerator == "cuda"


def test_jobs_that_each_call_their_gpu_0_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("the second job waits"))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with own_gpus(ComputeSettings()):
        monkeypatch.setenv("SLURM_JOB_ID", "2")
        with own_gpus(ComputeSettings()):
            assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("answer", "running"),
    [
        ("RUNNING\n", True),
        ("FAILED\n", False),
        (("Invalid job id specified",), False),
        (("Socket timed out",), True),
    ],
)
def test_silence_from_slurm_does_not_free_a_run(answers, monkeypatch, answer, running):
    monkeypatch.setattr("shutil.which", lambda name: name)
    answers["squeue"] = answer
    assert slurm.may_be_running("7") is running


def test_ranks_meet_at_a_node_s_address_and_not_its_name(answers):
    answers |= {
        "hostnames": "g1\ng2\n",
        "show node g1": "NodeName=g1\n  NodeAddr=g1-ib NodeHostName=x",
    }
    assert slurm.first_address("g[1-2]") == "g1-ib"


def test_limits_come_from_the_qos_the_account_and_the_partition(answers):
    answers["sinfo"] = "gpu* 2-00:00:00\nlong infinite\n"
    assert queue_limits(Site()) == Limits(None, 2880)
    answers["association"] = "|50|12:00:00|normal\nother|1||\n"
    assert queue_limits(Site()) == Limits(50, 720)
    answers["qos normal"] = "8|\n"
    assert queue_limits(Site()) == Limits(8, 720)


def test_a_driver_whose_successor_is_refused_runs_and_asks_again(answers, monkeypatch, tmp_path):
    replies = iter([(LIMIT,), "9\n"])
    cancelled = tmp_path / "cancelled"
    answers |= {"sbatch": lambda: next(replies), "scancel 9": lambda: cancelled.touch() or ""}
    monkeypatch.setattr("os.environ", {"SLURM_JOB_ID": "8"})
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(driver, "_RETRY_SECONDS", 0.05)
    sleeper = [sys.executable, "-c", "import time; time.sleep(0.5)"]
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _: start(sleeper))
    assert driver.drive([], 1, []) == 0
    assert cancelled.exists()


@pytest.mark.parametrize(
    ("code", "own_state", "cancels"),
    [
        (0, "RUNNING", True),
        (0, "TIMEOUT", True),
        (1, "RUNNING", True),
        (1, "COMPLETING", False),
        (-9, "RUNNING", False),
    ],
)
def test_a_driver_cancels_its_successor_only_if_snakemake_ended_by_itself(
    answers, monkeypatch, code, own_state, cancels
):
    cancelled = []
    answers |= {"sbatch": "9\n", "squeue --jobs=8": own_state}
    answers["scancel 9"] = lambda: cancelled.append(9) or ""
    monkeypatch.setattr("os.environ", {"SLURM_JOB_ID": "8"})
    monkeypatch.setattr("signal.signal", lambda *_: None)
    script = f"exit {code}" if code >= 0 else f"kill {code} $$"
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _: start(["/bin/sh", "-c", script]))
    assert driver.drive([], 1, []) == code
    assert bool(cancelled) == cancels


def test_the_doctor_names_a_time_limit_and_a_job_that_slurm_refuses(answers, monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda name: name)
    answers |= {"sinfo %l": "gpu* 1:00:00\n", "sbatch": ("sbatch: error: Invalid account",)}
    outcome = maskmill("doctor", "demo", "--results", tmp_path, "--json")
    failed = [f["detail"] for f in json.loads(outcome.out)["findings"] if f["status"] == "failed"]
    assert outcome.code == 1
    assert len(failed) == 2
    assert "Invalid account" in failed[0]
    assert "may take 60 minutes" in failed[1]


@pytest.mark.slow
def test_the_doctor_checks_a_machine_without_slurm(tmp_path):
    found = maskmill("doctor", "demo", "--here", "--results", tmp_path, "--json").json
    assert {(each["check"], each["status"]) for each in found["findings"]} >= {
        ("all-reduce", "ok"),
        ("file locks", "ok"),
        ("disk", "ok"),
    }


@pytest.mark.parametrize(
    ("typed", "passed"),
    [
        ("mine", "--config study=mine"),
        ("mine -n --config data=d", "-n --config study=mine data=d"),
        ("mine --config=data=d", "--config study=mine data=d"),
        ("--config study=mine", "--config study=mine"),
    ],
)
def test_submit_adds_its_study_to_the_config_that_was_typed(monkeypatch, typed, passed):
    commands = []
    monkeypatch.setenv(driver.SUBMIT_VARIABLE, "")
    monkeypatch.setattr("os.execv", lambda _, command: commands.append(command))
    assert maskmill("submit").code == 2
    maskmill("submit", *typed.split())
    assert [command[3:] for command in commands] == [["--profile=slurm", *passed.split()]]


def test_a_job_without_a_message_is_blamed_on_the_disk_only_if_that_is_full(tmp_path):
    log = tmp_path / "job.log"
    log.touch()
    assert "lack of memory" in cause_in([log])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        cause = cause_in([log])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"the disk of {tmp_path} is full" in cause
