"""However a run ends, it leaves a valid report and no process."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from driver import BIN, ROOT, read_report, run, run_cases, write_suite

BEFORE = {"model": "mlp-tiny", "layout": "ddp=2", "steps": 1, "name": "before"}
ENDLESS = {"layout": "fsdp=2", "name": "endless", "timed_steps": 100000, "steps": 1}
AFTER = BEFORE | {"layout": "tp=2", "name": "after"}


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Job:
    """A command whose processes all carry a mark in their environment."""

    def __init__(self, folder, arguments):
        self.out = folder / "out"
        self.mark = f"ISOGRAD_TEST={folder}".encode()
        environment = os.environ | {"ISOGRAD_TEST": str(folder)}
        self.process = subprocess.Popen(
            [BIN / "isograd", *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL
        )

    def scratch_folders(self):
        """MPI's, which a killed isograd cannot remove."""
        values = {value for _, variables in self.processes().values() for value in variables}
        folders = [Path(value.decode().removeprefix("TMPDIR=")) for value in values if value.startswith(b"TMPDIR=")]
        return [folder for folder in folders if folder.name.startswith(".isograd-")]

    def processes(self):
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                variables = (entry / "environ").read_bytes().split(b"\0")
                if self.mark in variables:
                    found[int(entry.name)] = (entry / "comm").read_text().strip(), variables
            except OSError:
                continue
        return found

    def rank(self, number):
        [pid] = [
            pid for pid, (_, variables) in self.processes().items() if f"ISOGRAD_RANK={number}".encode() in variables
        ]
        return pid

    def in_second_case(self):
        report = self.out / "report.json"
        return (
            report.exists() and json.loads(report.read_text())["cases"] and list(self.out.glob("cases/*endless/step-1"))
        )

    def finish(self):
        status = self.process.wait(timeout=120)
        assert not self.processes()
        assert not list(self.out.glob(".*"))
        return status, read_report(self.out)


@contextmanager
def ended(job):
    try:
        yield
    finally:
        for pid in job.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.process.wait()


@contextmanager
def in_second_case(folder, **keys):
    """A run whose second case does not end by itself."""
    job = Job(folder, ["run", write_suite(folder, [BEFORE, ENDLESS | keys, AFTER]), "--out", "out"])
    with ended(job):
        until(job.in_second_case)
        yield job


@pytest.fixture
def job(tmp_path):
    with in_second_case(tmp_path) as job:
        yield job


def finding_of_rank_one(job):
    """Of a job that has lost its second case, and no other."""
    status, report = job.finish()
    assert status == 3
    assert [case["status"] for case in report["cases"]] == ["pass", "error", "pass"]
    lost = report["cases"][1]
    [finding] = lost["findings"]
    assert finding["ranks"] == [1]
    assert (job.out / lost["folder"] / "rank-1.log").exists()
    return finding


def test_a_killed_rank_is_named_with_the_end_of_its_output_and_the_rest_runs(job):
    with open(f"/proc/{job.rank(1)}/fd/2", "ab") as output:
        output.write(b"noise\n" * 5000 + b"last words \xff\x1b[2J\n")
    os.kill(job.rank(1), signal.SIGKILL)
    finding = finding_of_rank_one(job)
    assert finding["code"] == "crash"
    assert "signal 9" in finding["message"]
    assert "last words" in finding["details"]
    assert len(finding["details"]) < 200


def test_a_rank_that_crashes_is_named_and_a_killed_judge_is_replaced(job):
    [judge] = [pid for pid, (name, _) in job.processes().items() if name == "isograd-judge"]
    os.kill(judge, signal.SIGKILL)
    os.kill(job.rank(1), signal.SIGSEGV)
    finding = finding_of_rank_one(job)
    assert finding["code"] == "crash"
    assert "signal 11" in finding["message"]


def test_a_stopped_rank_is_named_and_the_rest_runs(tmp_path):
    with in_second_case(tmp_path, timeout=4) as job:
        os.kill(job.rank(1), signal.SIGSTOP)
        finding = finding_of_rank_one(job)
    assert finding["code"] == "hang"
    assert "held up by rank 1" in finding["message"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_had_finished(job, number):
    job.process.send_signal(number)
    status, report = job.finish()
    assert status == 3
    assert [case["status"] for case in report["cases"]] == ["pass"]
    assert report["summary"]["stopped"] == f"interrupted by {number.name}"


def test_no_rank_outlives_a_killed_isograd_not_even_a_stopped_one(job):
    [scratch] = job.scratch_folders()
    os.kill(job.rank(0), signal.SIGSTOP)
    job.process.kill()
    until(lambda: not job.processes())
    report = read_report(job.out)
    assert [case["status"] for case in report["cases"]] == ["pass"]
    assert report["summary"]["exit_status"] == 3
    shutil.rmtree(scratch)


@pytest.mark.parametrize(
    ("script", "words"),
    [("echo no slots; exit 7", "no slots"), ('shift 5; OMPI_COMM_WORLD_RANK=0 exec "$@"', "belongs to another MPI")],
)
def test_a_broken_or_foreign_launcher_is_an_error(tmp_path, script, words):
    launcher = tmp_path / "mpiexec"
    launcher.write_text(f"#!/bin/sh\n{script}\n")
    launcher.chmod(0o755)
    result = run_cases(tmp_path, [BEFORE, AFTER], env={"ISOGRAD_MPIEXEC": str(launcher)})
    assert result.status == 3
    assert [words in case["findings"][0]["details"] for case in result.cases] == [True, True]


def on_small_disk(folder, mounted, size, *arguments, script='"$@"'):
    """Runs isograd with `out` as its output folder, and a disk of that size at `mounted`. Gives the report."""
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "none", folder], capture_output=True).returncode != 0:
        pytest.skip("a small disk needs a mount namespace, which this machine does not allow")
    (folder / mounted).mkdir(parents=True)
    script = f"mount -t tmpfs -o size={size} none {mounted} && {script}; s=$?; cp out/report.json .; exit $s"
    command = [BIN / "isograd", arguments[0], "--out", "out", *arguments[1:]]
    done = subprocess.run([*private, "sh", "-c", script, "sh", *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    return read_report(folder)


# With the disk at out/cases, the output folder has room, as it has under a quota or once a passed trace is removed.
@pytest.mark.parametrize("engine", ["native", "pytorch"])
def test_a_full_disk_loses_no_finished_result_and_is_no_crash(tmp_path, engine):
    suite = write_suite(tmp_path, [BEFORE, {"layout": "fsdp=2", "steps": 50}, AFTER], defaults={"engine": engine})
    report = on_small_disk(tmp_path, "out/cases", "20m", "run", suite)
    assert [case["status"] for case in report["cases"]] == ["pass"]
    assert report["summary"]["stopped"] == "the disk is full"


def test_a_bench_whose_disk_fills_keeps_its_rounds_and_blames_no_rank(tmp_path):
    fill = """{ "$@" 2>log & }
        while kill -0 $! && ! grep -q 'round 3' log; do sleep 0.01; done
        while kill -0 $! && ! grep -q finished.:.1 out/report.json; do cat /dev/zero >>out/filler; sleep 0.01; done
        wait $!"""
    options = ["--model", "mlp-tiny", "--layout", "ddp=2", "--steps", "1", "--seconds", "2", "--margin", "0.000001"]
    [case] = on_small_disk(tmp_path, "out", "40m", "bench", *options, script=fill)["cases"]
    assert case["findings"][0]["code"] == "interrupted"
    assert "the disk is full" in case["findings"][0]["message"]
    assert case["bench"]["rounds"] >= 2


def test_a_trace_that_is_known_not_to_fit_costs_no_other_case(tmp_path):
    suite = write_suite(tmp_path, [BEFORE, {"layout": "fsdp=2", "steps": 50}, AFTER])
    report = on_small_disk(tmp_path, "out", "30m", "run", suite)
    assert [case["status"] for case in report["cases"]] == ["pass", "unsupported", "pass"]
    assert "of disk" in report["cases"][1]["findings"][0]["message"]


def test_no_room_for_the_pytorch_engines_inputs_is_no_crash(tmp_path):
    suite = write_suite(tmp_path, [{"layout": "ddp=2", "engine": "pytorch"}])
    report = on_small_disk(tmp_path, "out/cases", "128k", "run", suite)
    assert (report["cases"], report["summary"]["stopped"]) == ([], "the disk is full")


def test_verify_does_not_blame_the_script_for_a_full_output_disk(tmp_path):
    report = on_small_disk(tmp_path, "out/cases", "128k", "verify", "-n", "2", ROOT / "examples/ddp.py")
    assert (report["cases"], report["summary"]["stopped"]) == ([], "the disk is full")


def test_a_script_that_fills_another_disk_keeps_its_traceback(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("open('/dev/full', 'wb', buffering=0).write(b'weights')\n")
    [finding] = run(tmp_path / "out", "-n", "2", script, command="verify").cases[0]["findings"]
    assert finding["code"] == "crash"
    assert "a disk is full" in finding["message"]
    assert "train.py" in finding["details"]


@pytest.mark.parametrize("ending", ["crash", "killed"])
@pytest.mark.parametrize("launcher", [[], ["--launcher", "mpiexec --oversubscribe -n {n}"]], ids=["local", "launcher"])
def test_nothing_that_a_script_starts_outlives_verify(tmp_path, ending, launcher):
    """A child, and a daemon that has left both the script's session and its parent."""
    (tmp_path / "train.py").write_text(
        "import os, subprocess, time\n"
        "subprocess.Popen(['sleep', '300'])\n"
        "subprocess.run('setsid sleep 300 &', shell=True)\n"
        "open(f'{os.getpid()}.ready', 'w').close()\n"
        "while not os.path.exists('end'):\n    time.sleep(0.02)\n"
        "raise ValueError('no data')\n"
    )
    job = Job(tmp_path, ["verify", "-n", "2", *launcher, "--out", "out", "train.py"])
    with ended(job):
        until(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        until(lambda: [name for name, _ in job.processes().values()].count("sleep") == 4)
        if ending == "killed":
            scratch = job.scratch_folders()
            job.process.kill()
            until(lambda: not job.processes())
            for folder in scratch:
                shutil.rmtree(folder)
            return
        (tmp_path / "end").touch()
        [finding] = job.finish()[1]["cases"][0]["findings"]
    assert finding["details"].index("ValueError: no data") < finding["details"].index("train.py")
