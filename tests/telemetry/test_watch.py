"""`isograd watch`, on the stand-in NVML and on real processes."""

import json
import os
import signal
import subprocess
import sys

import pytest
from driver import BIN, isograd
from standin import Gpus

WORKS = {"utilisation": 97, "demand": 520_000, "memory": 60_000_000_000}


def watch(folder, *command, env=None):
    done = isograd("watch", "--interval", 0.05, "--out", folder / "out", "--", *command, env=env)
    report = json.loads((folder / "out/watch.json").read_text())
    assert report["exit_status"] == done.returncode
    return done, report


def watch_gpus(folder, gpus, answers, ending="", **env):
    """The job gives the GPUs these answers, and runs for a second."""
    writes = [
        f"echo {value} > {index}/new && mv {index}/new {index}/{name}"
        for index, own in answers.items()
        for name, value in own.items()
    ]
    job = "; ".join(['cd "$NVML_STANDIN"', *writes, "sleep 1", ending])
    done, report = watch(folder, "sh", "-c", job, env=gpus.env | env)
    return (
        done,
        [worker["state"] for worker in report["workers"]],
        [(f["code"], f["ranks"]) for f in report["findings"]],
    )


def working(*indices):
    return {index: WORKS | {"processes": 100 + index} for index in indices}


def test_four_idle_gpus_of_eight_are_named(tmp_path):
    done, states, findings = watch_gpus(tmp_path, Gpus(tmp_path, 8), working(0, 1, 2, 3))
    assert (done.returncode, states, findings) == (1, ["working"] * 4 + ["idle"] * 4, [("idle-gpus", [4, 5, 6, 7])])
    assert "GPUs 4 to 7 of 8 sat idle" in done.stderr


def test_the_time_between_a_jobs_launches_is_not_idleness(tmp_path):
    def launch(utilisation, processes):
        return f"echo {utilisation} > 0/new && mv 0/new 0/utilisation; echo {processes} > 0/new && mv 0/new 0/processes"

    gpus = Gpus(tmp_path, 2)
    job = ['cd "$NVML_STANDIN"', launch(60, 100), "sleep 0.25", launch(0, ""), "sleep 2", launch(60, 101), "sleep 0.25"]
    _, report = watch(tmp_path, "sh", "-c", "; ".join(job), env=gpus.env)
    assert [worker["state"] for worker in report["workers"]] == ["working", "idle"]


def test_only_the_gpus_that_the_job_may_use_count(tmp_path):
    gpus = Gpus(tmp_path, 8)
    gpus.set(6, **WORKS, processes=7)
    done, states, _ = watch_gpus(tmp_path, gpus, working(1, 3), CUDA_VISIBLE_DEVICES="3,GPU-1,6,-1,0")
    assert (done.returncode, states) == (0, ["working", "working", "other job"])


def test_waiting_holding_and_piling_are_told_from_work(tmp_path):
    answers = working(0, 1, 2)
    answers[0]["processes"] = "100 101 102"
    answers[1] |= {"utilisation": 100, "demand": 130_000}
    answers[2] |= {"utilisation": 0, "demand": 110_000}
    _, states, findings = watch_gpus(tmp_path, Gpus(tmp_path, 3), answers)
    assert states == ["working", "waiting", "holding"]
    assert findings == [("idle-memory", [2]), ("waiting-gpus", [1]), ("shared-device", [0])]


@pytest.mark.parametrize(("answer", "said"), [(None, "Not Supported"), ("denied", "Insufficient Permissions")])
def test_a_gpu_that_does_not_answer_is_no_pass(tmp_path, answer, said):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, utilisation=answer)
    done, states, _ = watch_gpus(tmp_path, gpus, working(0))
    assert (done.returncode, states) == (3, ["working", "unknown"])
    assert said in " ".join(done.stderr.split())


@pytest.mark.parametrize(("ending", "status"), [("echo out; exit 42", 42), ("echo out; kill -9 $$", 137)])
def test_the_jobs_own_failure_and_output_are_passed_on(tmp_path, ending, status):
    done, _, findings = watch_gpus(tmp_path, Gpus(tmp_path, 2), working(0), ending)
    assert (done.returncode, done.stdout, findings) == (status, "out\n", [("idle-gpus", [1])])


def test_without_gpus_an_idle_rank_is_named(tmp_path):
    job = 'RANK=0 timeout 2 "$0" -c "while 1: pass" & RANK=1 "$0" -c "import time; time.sleep(2)"; wait; exit 0'
    done, report = watch(tmp_path, "sh", "-c", job, sys.executable, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, report["watched"]) == (1, "rank")
    assert [(finding["code"], finding["ranks"]) for finding in report["findings"]] == [("idle-processes", [1])]


def test_a_long_start_up_does_not_hide_an_idle_rank(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time\n"
        "start, kept = time.time(), []\n"
        "while time.time() < start + 4:\n"
        "    kept.append(b'x' * 100_000 + bytes([sum(range(100_000)) % 2]))\n"
        "while time.time() < start + 6.5:\n"
        "    time.sleep(0.1) if os.environ['RANK'] == '1' else None\n"
    )
    job = 'RANK=0 "$0" "$1" & RANK=1 "$0" "$1"; wait'
    _, report = watch(tmp_path, "sh", "-c", job, sys.executable, tmp_path / "job.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(finding["code"], finding["ranks"]) for finding in report["findings"]] == [("idle-processes", [1])]


def test_each_of_a_launchers_tasks_has_a_folder_and_report_shows_them_together(tmp_path):
    for task in (0, 1):
        gpus = Gpus(tmp_path / str(task), 2)
        works = "; ".join(f"echo 97 >{index}/new; mv {index}/new {index}/utilisation" for index in range(2 - task))
        env = gpus.env | {"SLURM_PROCID": str(task), "SLURM_STEP_NUM_TASKS": "2"}
        job = f'cd "$NVML_STANDIN"; echo 500000 | tee 0/demand >1/demand; {works}; sleep 0.5'
        assert (
            isograd("watch", "--interval", 0.05, "--out", tmp_path / "out", "--", "sh", "-c", job, env=env).returncode
            == task
        )
    text = isograd("report", tmp_path / "out").stdout
    assert ("GPU 1 of 2 sat idle" in text, "1 of 2 hosts had a finding" in text) == (True, True)
    assert len(json.loads(isograd("report", tmp_path / "out", "--format", "json").stdout)) == 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no other CPU to use")
def test_without_gpus_processes_bound_to_one_cpu_are_named_and_helpers_are_not(tmp_path):
    spin = f'timeout 2 "$0" -c "import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nwhile 1: pass"'
    _, report = watch(
        tmp_path, "sh", "-c", f"{spin} | cat & {spin}; wait; exit 0", sys.executable, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert [finding["code"] for finding in report["findings"]] == ["shared-device"]


def test_a_job_too_short_to_judge_and_one_that_cannot_start(tmp_path):
    assert watch(tmp_path, "true")[0].returncode == 3
    assert "already holds a report" in isograd("watch", "--out", tmp_path / "out", "--", "true").stderr
    done = isograd("watch", "--", "no-such-program")
    assert (done.returncode, "cannot start no-such-program" in done.stderr) == (2, True)


def test_a_signal_reaches_the_job():
    command = [
        BIN / "isograd",
        "watch",
        "--",
        "sh",
        "-c",
        "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 7
