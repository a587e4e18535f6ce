"""The native engine and the judge, on the stand-in device that tests/device/standin.hpp describes."""

import shlex
import shutil

import driver
import pytest
from driver import BIN, check, isograd, run, run_cases


@pytest.fixture(autouse=True)
def on_the_stand_in(tmp_path, monkeypatch):
    """A copy of isograd, whose worker and judge load the device. Other processes would only start more slowly."""
    folder = tmp_path / "build/bin"
    folder.mkdir(parents=True)
    shutil.copy(BIN / "isograd", folder)
    (folder.parent / "lib").symlink_to(BIN.parent / "lib")
    library = shlex.quote(str(BIN.parent / "standin/libstandin-device.so"))
    for name in ("isograd-worker", "isograd-judge"):
        program = shlex.quote(str(BIN / name))
        (folder / name).write_text(f'#!/bin/sh\nLD_PRELOAD="$LD_PRELOAD "{library} exec {program} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setattr(driver, "BIN", folder)


def test_the_smoke_suite_passes(tmp_path):
    done = run(tmp_path / "out", "smoke", env={"STANDIN_DEVICES": "4"})
    assert done.status == 0, done.output
    assert len(done.cases) == 18
    for case in done.cases:
        assert (case["status"], case["device"], case["backend"]) == ("pass", "standin", "mpi")
        assert case["oversubscribed"] == (case["world_size"] > 4)
        assert check(case, "baseline")["status"] == check(case, "memory")["status"] == "pass"
        for rank in case["ranks"]:
            assert rank["device"] == f"standin:{rank['rank'] % 4}"
            assert rank["reserved_memory_bytes"] > rank["peak_memory_bytes"] > rank["resting_memory_bytes"] > 0


def test_triage_names_a_device_and_tries_the_others_link(tmp_path):
    arguments = ["--model", "mlp-tiny", "--set", "layers=1", "--inject", "bit-flip@1", "--slowdown", 100]
    [case] = run(tmp_path / "out", *arguments, command="triage", env={"STANDIN_DEVICES": "3"}).cases
    assert [(found["code"], found["ranks"]) for found in case["findings"]] == [("corrupt-device", [1])]
    assert "standin:1" in case["findings"][0]["message"]
    assert [(link["from"], link["to"], link["health"]) for link in case["triage"]["links"]] == [(0, 2, "sound")]


def test_experts_cut_sequences_and_low_precisions_pass(tmp_path):
    common = {"model": "moe-tiny", "layers": 2, "batch": 4, "seq_len": 8, "steps": 2, "timed_steps": 0, "packing": True}
    cases = [
        {"layout": "cp=2,ep=2,zero=3", "precision": "fp8", "dropout": 0.1},
        {"layout": "cp=2,attention=all-to-all", "precision": "fp16", "optimizer": "muon"},
    ]
    done = run_cases(tmp_path, [common | case for case in cases], env={"STANDIN_DEVICES": "2"})
    assert (done.status, {case["device"] for case in done.cases}) == (0, {"standin"}), done.output


def test_faults_are_named_on_ranks_that_share_a_device(tmp_path):
    done = run(tmp_path / "out", "faults", "--filter", "*inject*@(leak|slow-rank|bit-flip|dropout-same-mask)*")
    assert (done.status, len(done.cases)) == (0, 4), done.output


def test_bench_says_how_to_use_the_gpus_that_it_leaves_idle(tmp_path):
    eight = {"STANDIN_DEVICES": "8"}
    arguments = ("--model", "mlp-tiny", "--seconds", 0.05, "--peak-tflops", 1, "--timeline")
    done = run(tmp_path / "out", *arguments, command="bench", env=eight)
    assert done.status == 0, done.output
    assert "on 1 of 8 x standin\n7 GPUs will sit idle" in done.output
    advice = done.output.split("give a layout such as ")[1].splitlines()[0].split()
    assert ".fsdp8" in isograd("bench", "--model", "mlp-tiny", *advice, "--list", env=eight).stdout
