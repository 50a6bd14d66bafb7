"""What is submitted and when, against a mock of Slurm's commands."""

import json
import resource
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import STUDIES, maskmill, write_study

from maskmill.api.console.messages import cause_in
from maskmill.cluster import driver
from maskmill.cluster.attempts import SUCCESSOR_VARIABLE
from maskmill.cluster.checks import cluster_problems
from maskmill.cluster.limits import Limits, queue_limits
from maskmill.cluster.policy import SubmissionPolicy
from maskmill.cluster.requests import Requests, asks_for_gpus, sbatch_options, training_request
from maskmill.core import slurm
from maskmill.core.files import write_text
from maskmill.core.settings import ComputeSettings
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.study.site import Site

LIMIT = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
BANNER = "Welcome\n| Your quota: 80 | of 100 |\n-----\n"


@pytest.fixture
def answers(monkeypatch):
    """Mock Slurm's commands. Return a dict in which a test sets their answers.

    A key lists words that must all occur in the command. A value is the command's output, a tuple
    with its error message, or a function that returns either. Other commands print nothing.
    Every output comes between two banners.
    """
    known = {}

    def find_answer(command_line):
        for key, answer in known.items():
            if all(word in command_line for word in key.split()):
                return answer() if callable(answer) else answer
        return ""

    def run_command(*command, stdin=None):
        answer = find_answer(" ".join(command))
        if isinstance(answer, tuple):
            return subprocess.CompletedProcess(command, 1, "", answer[0])
        if any(word.startswith("--format=") for word in command):
            answer = "".join(f"maskmill-row|{row}\n" for row in answer.splitlines())
        return subprocess.CompletedProcess(command, 0, f"{BANNER}{answer}{BANNER}", "")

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


def test_a_job_whose_runs_are_done_is_not_submitted_for_its_receipt_alone(tmp_path, answers):
    policy, output = first_job(plan_of(tmp_path, study="demo"))
    assert not policy.is_finished(output)
    write_text(Path(output).with_name("result.json"), "{}")
    assert policy.is_finished(output)


def test_a_failure_brings_a_pause_and_other_nodes_if_there_are_enough(tmp_path, answers):
    answers |= {"hostnames n[1-2]": "n1\nn2\n", "hostnames n9": "n9\n"}
    answers["sinfo"] = "a*|n1|idle\na*|n2|idle\na*|n3|alloc\na*|n4|drain\nb|n5|idle\na*|n9|idle\n"
    policy, output = first_job(plan_of(tmp_path, "exclude: [n9]"))
    assert policy.may_submit(output, {})
    assert policy.record_failure(output, slurm.SlurmJob("7", "FAILED", nodes="n[1-2]"))[0]
    assert not policy.may_submit(output, {})
    assert policy.nodes_to_exclude(output, {"nodes": 1}) == "n9,n1,n2"
    assert policy.nodes_to_exclude(output, {"nodes": 2}) == "n9"


def test_max_jobs_counts_each_job_that_is_alive_once(tmp_path, answers):
    policy, _ = first_job(plan_of(tmp_path, "max_jobs: 2"))
    listed = [("1", "COMPLETED"), ("2", "RUNNING"), ("2", "RUNNING"), ("3", "PENDING")]
    jobs = [slurm.SlurmJob(*row) for row in listed]
    assert [policy.has_room(jobs[:n]) for n in (3, 4)] == [True, False]


@pytest.mark.parametrize(
    "printed",
    ["41\n", "41;other\n", "Submitted batch job 41\n", "2026\n41\n7\n", "Queued as #41\n"],
)
def test_the_id_of_a_new_job_is_found_among_what_a_site_prints(answers, printed):
    rows = [(40, "maskmill-a"), (41, "maskmill-a"), (42, "maskmill-b")]
    answers["squeue"] = "\n".join(f"{n}|PENDING|None||0:00|1|N/A|{name}|" for n, name in rows)
    answers["sbatch"] = printed
    assert slurm.submit(["--job-name=maskmill-a"], "true") == "41"


@pytest.mark.parametrize(
    ("printed", "is_transient"),
    [
        ("Scratch is temporarily unavailable.\nsbatch: error: Invalid account", False),
        (f"Welcome\n{LIMIT}\nsbatch: error: Batch job submission failed", True),
        ("sbatch: error: Required partition not available (inactive or drain)", True),
    ],
)
def test_a_refusal_is_judged_by_slurm_s_words_and_not_the_banner_s(printed, is_transient):
    assert slurm.Refused(printed).is_transient is is_transient


@pytest.mark.parametrize(
    ("used", "gres", "seconds"),
    [
        ("1:05", "gres:gpu:4", 520),
        ("1-01:00:00", "gres/gpu:a100_3g.20gb:1", 180_000),
        ("0:10", "gres/gpu=8", 160),
        ("0:10", "gpu:2080:2,lscratch:50", 40),
        ("1:05", "N/A", 0),
        ("INVALID", "gres:gpu:4", 0),
    ],
)
def test_a_job_is_charged_for_every_gpu_of_its_two_nodes(answers, used, gres, seconds):
    answers["squeue"] = f"7|FAILED|NonZeroExitCode|n[1-2]|{used}|2|{gres}|maskmill-a|x|y"
    assert slurm.jobs() == [
        slurm.SlurmJob("7", "FAILED", "maskmill-a", "x|y", "", "n[1-2]", seconds)
    ]


def test_a_slow_sinfo_stops_no_study_and_an_estimate_only_one_that_has_not_started(
    tmp_path, answers, monkeypatch, capsys
):
    text = "compute: {accelerator: auto}\nbudget: {gpu_hours: 1.0e-12}"
    plan = plan_of(tmp_path, study=write_study(tmp_path, text))
    outputs = {plan.paths.receipt(plan.runs[0])}

    def problems():
        found = [*cluster_problems(plan, outputs, True), budget.excess(plan, plan.runs)]
        return " ".join(filter(None, found))

    answers["sinfo"] = ("sinfo: timed out after 120 s",)
    assert cluster_problems(plan, outputs, True) == []
    assert "Slurm is slow to answer" in capsys.readouterr().err
    answers["sinfo"] = ("sinfo: No such file or directory",)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    expected = ("Run this on a login node", "0.0 are free", "more are needed")
    found = problems()
    assert all(part in found for part in expected)
    monkeypatch.setenv(budget.UNDER_WAY_VARIABLE, "1")
    assert not problems()
    warned = capsys.readouterr().err
    assert all(part in warned for part in expected)


def test_the_cpu_request_is_tried_only_if_a_cpu_job_is_due(tmp_path, answers):
    plan = plan_of(
        tmp_path, "cpu_account: x", write_study(tmp_path, "compute: {accelerator: auto}")
    )
    answers["sbatch --account=x"] = ("allocation failure: Invalid account",)
    run = plan.runs[0]
    assert cluster_problems(plan, {plan.output(run)}, True) == []
    (problem,) = cluster_problems(plan, {plan.output(run), plan.output(run.stores[0])}, True)
    assert "refuse the CPU jobs (--account=x " in problem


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
    answers["sinfo"] = "gpu*|2-00:00:00\nlong|infinite\n"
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
    answers |= {"sinfo %l": "gpu*|1:00:00\n", "sbatch": ("sbatch: error: Invalid account",)}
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
