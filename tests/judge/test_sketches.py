"""Traces with sketches, and a judge with little room."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from driver import BIN, ROOT, check, isograd, run, run_cases, write_suite
from safetensors.numpy import load_file, save_file

MATRIX = "layers.1.mlp.up.weight"
CASE = {"layout": "fsdp=2", "sketch": "on", "timed_steps": 0, "steps": 2, "layers": 2, "seq_len": 8}


def judge(folder, **env):
    done = subprocess.run(
        ["env", *(f"{k}={v}" for k, v in env.items()), BIN / "isograd-judge", folder], capture_output=True
    )
    return json.loads(done.stdout)


def codes(verdict):
    return [finding["code"] for finding in verdict["findings"] if not finding["warning"]]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    cases = [CASE, CASE | {"optimizer": "sgd"}, CASE | {"sketch": "off"}]
    result = run_cases(tmp_path_factory.mktemp("traces"), cases, "--keep-traces", "--device", "cpu")
    assert result.status == 0, result.output
    return result


@pytest.fixture(scope="module")
def traces(sound):
    return dict(zip(["adamw", "sgd", "whole"], (sound.folder / case["folder"] for case in sound.cases), strict=True))


@pytest.fixture
def trace(traces, tmp_path):
    return shutil.copytree(traces["adamw"], tmp_path / "trace")


def holder(trace, step):
    """The rank that has the start of MATRIX."""
    manifests = (json.loads((trace / f"step-{step}/rank-{rank}.json").read_text()) for rank in (0, 1))
    return next(m["rank"] for m in manifests if any(p["name"] == MATRIX and p["range"][0] == 0 for p in m["pieces"]))


def alter(trace, step, kind, change):
    path = trace / f"step-{step}/rank-{holder(trace, step)}.safetensors"
    tensors = load_file(path)
    change(tensors[f"{kind}/{MATRIX}"])
    save_file(tensors, path)


def alter_piece(trace, step, kind, change):
    path = trace / f"step-{step}/rank-{holder(trace, step)}.json"
    manifest = json.loads(path.read_text())
    change(next(piece for piece in manifest["pieces"] if (piece["kind"], piece["name"]) == (kind, MATRIX)))
    path.write_text(json.dumps(manifest))


def add(amount, where=...):
    def change(values):
        values[where] += amount

    return change


def test_a_sketched_trace_is_smaller_and_estimates_the_same_errors(sound, traces):
    def size(folder):
        return sum(path.stat().st_size for path in folder.glob("step-0/*.safetensors"))

    assert [json.loads((traces[name] / "trace.json").read_text())["version"] for name in ("adamw", "whole")] == [2, 1]
    assert size(traces["adamw"]) < 0.6 * size(traces["whole"])
    sketched, _, whole = sound.cases
    assert "from sketches" in check(sketched, "gradients")["note"]
    ratios = [
        a["relative_error"][1] / b["relative_error"][1]
        for a, b in zip(sketched["gradients"], whole["gradients"], strict=True)
    ]
    assert 0.8 < min(ratios) < max(ratios) < 1.25


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("gradient-mismatch", lambda t: alter(t, 1, "sketch", add(1e-3))),
        ("gradient-mismatch", lambda t: alter(t, 1, "sample", add(1e-5, 2))),
        ("non-finite", lambda t: alter(t, 0, "sketch", add(np.nan, 0))),
        ("non-finite", lambda t: alter_piece(t, 0, "gradient", lambda piece: piece["sketched"].update(squares=None))),
        (
            "gradient-mismatch",
            lambda t: alter_piece(t, 0, "gradient", lambda piece: piece["sketched"].update(squares=1)),
        ),
        (
            "init-mismatch",
            lambda t: alter_piece(t, 0, "parameter", lambda piece: piece.update(crc32=piece["crc32"] ^ 1)),
        ),
        ("incomplete-trace", lambda t: alter_piece(t, 1, "gradient", lambda piece: piece.update(sketched=None))),
        ("incomplete-trace", lambda t: alter_piece(t, 1, "parameter", lambda piece: piece.update(crc32=1))),
        ("update-mismatch", lambda t: alter(t, 2, "parameter", add(1e-6, slice(0, 512)))),
    ],
)
def test_an_altered_sketch_is_rejected(trace, code, change):
    change(trace)
    assert codes(judge(trace)) == [code]


@pytest.mark.parametrize(("optimizer", "amount"), [("adamw", 0.01), ("adamw", np.nan), ("sgd", 1e-3)])
def test_a_wrong_weight_outside_the_sample_is_seen(traces, tmp_path, optimizer, amount):
    # At most one of two neighbours is sampled.
    for index in (4, 5):
        trace = shutil.copytree(traces[optimizer], tmp_path / str(index))
        alter(trace, 2, "parameter", add(amount, index))
        assert codes(judge(trace)) == ["update-mismatch"]


def test_version_1_has_no_sketches(trace):
    header = json.loads((trace / "trace.json").read_text())
    (trace / "trace.json").write_text(json.dumps(header | {"version": 1}))
    assert codes(judge(trace)) == ["incomplete-trace"]


@pytest.fixture(scope="module")
def tolerance(sound, traces, tmp_path_factory):
    """What must be added to a sketch of MATRIX to use all of its tolerance."""

    def used(verdict):
        return next(entry for entry in verdict["gradients"] if entry["name"] == MATRIX)["tolerance_used"][0]

    assert used(sound.cases[0]) < 0.3
    probe = shutil.copytree(traces["adamw"], tmp_path_factory.mktemp("probe") / "trace")
    alter(probe, 0, "sketch", add(1.0))
    return 1 / used(judge(probe))


@pytest.mark.parametrize(
    ("share", "code"), [(0.7, "sketch-undecided"), (1.5, "sketch-undecided"), (5, "gradient-mismatch")]
)
def test_a_result_that_distortion_could_turn_is_neither_passed_nor_blamed(trace, tolerance, share, code):
    alter(trace, 0, "sketch", add(share * tolerance))
    verdict = judge(trace)
    assert (codes(verdict), verdict["findings"][0]["tensors"]) == ([code], [MATRIX])
    assert verdict["status"] == ("unsupported" if code == "sketch-undecided" else "fail")


def test_a_second_run_writes_whole_what_is_in_doubt(sound, trace, tolerance, tmp_path):
    alter(trace, 0, "sketch", add(tolerance))
    # A judge that is shown the doubtful trace in place of the first that it is given.
    programs = shutil.copytree(BIN, tmp_path / "bin", symlinks=True, copy_function=os.symlink)
    (tmp_path / "lib").symlink_to(BIN.parent / "lib")
    for name in ("isograd", "isograd-judge"):
        (programs / name).unlink()
    shutil.copy(BIN / "isograd", programs)
    (programs / "isograd-judge").write_text(f'#!/bin/sh\nsed -u \'1c"{trace}"\' | "{BIN}/isograd-judge" "$@"\n')
    (programs / "isograd-judge").chmod(0o755)
    command = [
        programs / "isograd",
        "run",
        write_suite(tmp_path, [CASE]),
        "--keep-traces",
        "--device",
        "cpu",
        "--out",
        tmp_path / "again",
    ]
    assert subprocess.run(command, capture_output=True).returncode == 0
    [result] = json.loads((tmp_path / "again/report.json").read_text())["cases"]
    assert (result["id"], result["config"]) == (sound.cases[0]["id"], sound.cases[0]["config"])
    assert "a further run" in check(result, "gradients")["note"]
    assert json.loads((tmp_path / "again" / result["folder"] / "trace.json").read_text())["case"]["whole"] == [MATRIX]


def test_planted_faults_keep_their_findings_under_sketches(tmp_path):
    faults = ["sum-not-mean", "mean-of-means", "scaled-per-stage", "tied-unsynced", "shard-padding", "clip-per-stage"]
    faults += ["bit-flip", "stale-gather", "resume-loses-step", "decay-flattened"]
    filters = [word for fault in faults for word in ("--filter", f"*inject-{fault}")]
    keys = ["--set=sketch=on", "--set=timed_steps=0"]
    result = run(tmp_path, ROOT / "suites/faults.json", *keys, "--device", "cpu", *filters)
    assert len(result.cases) == len(faults)
    assert result.status == 0, result.output


def test_the_verdict_does_not_depend_on_the_judges_room(traces, trace):
    alter(trace, 1, "sketch", add(1e-3))
    for folder, expected in [(traces["whole"], []), (trace, ["gradient-mismatch"])]:
        roomy, cramped = judge(folder), judge(folder, ISOGRAD_MEMORY_BYTES=1)
        assert codes(cramped) == codes(roomy) == expected
        assert len(roomy["curve"]) == CASE["steps"]
        assert [c["status"] for c in cramped["checks"]] == [c["status"] for c in roomy["checks"]]
        assert [p["reference_loss"] for p in cramped["curve"]] == pytest.approx(
            [p["reference_loss"] for p in roomy["curve"]], rel=1e-12
        )
        assert not list(folder.glob("isograd-spill*"))


def test_the_judge_fits_one_gpu_for_llama_8b_and_its_memory_follows_a_layer():
    def plan(*arguments):
        return json.loads(isograd("plan", "--json", "--model", "llama-8b", *arguments).stdout)["cases"][0]["judge"]

    assert plan()["gpu"]["gpu_bytes"] < 60e9
    assert plan("--set", "layers=320")["gpu"]["gpu_bytes"] == plan()["gpu"]["gpu_bytes"]
    assert plan("--set", "layers=320")["cpu"]["host_bytes"] == plan()["cpu"]["host_bytes"]


def test_a_case_whose_trace_cannot_fit_the_disk_is_not_started(tmp_path):
    suite = write_suite(tmp_path, [{"model": "llama-small", "precision": "fp64", "layers": 60, "steps": 100000}])
    [case] = run(tmp_path / "out", suite, "--device", "cpu").cases
    assert case["status"] == "unsupported"
    assert "of disk" in case["findings"][0]["message"]
