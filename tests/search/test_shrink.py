"""isograd shrink, on real ranks."""

import json
import shlex
import signal
import subprocess

import pytest
from driver import BIN, findings, isograd, read_report, run, run_cases, torchrun

SMALL = {"model": "mlp-tiny", "layers": 1, "steps": 1, "timed_steps": 0}
PLAIN = SMALL | {"optimizer": "sgd", "momentum": 0, "weight_decay": 0, "clip_norm": 0}


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    known = {"status": "fail", "reason": "Known."}
    cases = [
        SMALL | {"layout": "ddp=2,tp=2"},
        SMALL | {"layout": "ddp=2,tp=2", "inject": "sum-not-mean", "expect": known},
        {"layout": "pp=2,fsdp=2,recompute=on", "dropout": 0.1, "inject": "clip-per-stage", "name": "<b>`red`"},
    ]
    return run_cases(tmp_path_factory.mktemp("night"), cases).folder


def needed(case):
    return {ingredient["name"] for ingredient in case["shrink"]["needed"]}


def test_the_unexpected_failure_shrinks_to_a_command_that_repeats_it(night, tmp_path):
    done = run(tmp_path / "out", night, command="shrink")
    [case] = done.cases
    assert (done.status, case["findings"][0]["code"], case["world_size"]) == (1, "clip-norm", 2)
    assert needed(case) == {"pp=2", "layers=2", "clip_norm=0.25", "inject=clip-per-stage"}
    assert {"dp_shard=2", "recompute=on", "dropout=0.1"} < set(case["shrink"]["removed"])
    assert (case["shrink"]["is_minimal"], case["shrink"]["failures"], case["shrink"]["runs"]) == (True, 5, 5)
    assert [path.name for path in (done.folder / "cases").iterdir()] == [case["folder"].removeprefix("cases/")]
    ticket = (done.folder / "bug.md").read_text()
    assert ticket in done.output
    assert f"```sh\n{case['reproduce']}\n```" in ticket
    assert done.report["environment"]["versions"]["libtorch"] in ticket
    [again] = run(tmp_path / "again", *shlex.split(case["reproduce"])[2:]).cases
    assert (again["id"], again["findings"][0]["code"]) == (case["id"], "clip-norm")


def test_an_interrupted_search_keeps_the_smallest_case_so_far(night, tmp_path):
    command = [BIN / "isograd", "shrink", night, "--filter", "*sum-not-mean", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert any("smaller forms" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        process.communicate()
    [case] = read_report(tmp_path)["cases"]
    assert (process.returncode, case["layout"], case["shrink"]["is_minimal"]) == (1, "ddp=2", False)
    assert list(findings(case)) == ["gradient-scale", "interrupted"]
    assert case["reproduce"] in (tmp_path / "bug.md").read_text()


def test_a_failure_that_does_not_come_again_is_no_pass(night, tmp_path):
    report = json.loads((night / "report.json").read_text())
    report["cases"][2]["config"] = PLAIN
    (tmp_path / "report.json").write_text(json.dumps(report))
    done = run(tmp_path / "out", tmp_path / "report.json", "--repeats", 2, command="shrink")
    assert (done.status, list(findings(done.cases[0]))) == (3, ["not-reproduced"])
    assert "in 2 runs, the case never gave clip-norm" in done.output
    assert not (done.folder / "bug.md").exists()


@pytest.mark.parametrize(
    ("glob", "message"), [("*tp2.layers1", "there is nothing to shrink"), ("none", "names no case of")]
)
def test_a_case_with_no_finding_is_refused(night, glob, message):
    done = isograd("shrink", night, "--filter", glob)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_fault_of_pytorch_gets_a_script_that_needs_no_isograd(tmp_path):
    leak = PLAIN | {"engine": "pytorch", "layout": "tp=2,recompute=on", "dropout": 0.1, "timed_steps": 2}
    red = run_cases(tmp_path, [leak])
    done = run(tmp_path / "small", red.folder, "--repeats", 1, command="shrink")
    [case] = done.cases
    assert needed(case) == {"tp=2", "recompute=on", "dropout=0.1", "timed_steps=2", "engine=pytorch"}
    assert "Without recompute=on, it passes" in case["shrink"]["script_note"]
    script = done.folder / "reproduce.py"
    assert script.read_text() == case["shrink"]["script"]
    shown = subprocess.run([*torchrun(), "--nproc-per-node=2", script], capture_output=True, text=True, timeout=120)
    assert "AssertionError: wrong: the tensors' bytes grow" in shown.stderr
