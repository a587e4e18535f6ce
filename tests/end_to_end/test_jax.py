"""The jax engine: jax.sharding before the same judge, from one process and from one for each device."""

import json
import sys

import pytest
from driver import JAX_PYTHON, check, findings, holds_only_reports, isograd, run, run_cases, write_suite

needs_jax = pytest.mark.skipif(JAX_PYTHON is None, reason="scripts/test installs JAX")
SMALL = {"engine": "jax", "layers": 2, "batch": 11, "seq_len": 7, "precision": "fp64"}


def assert_all_pass(result):
    assert result.status == 0, result.output
    for case in result.cases:
        for name in ("loss", "replicas", "gradients", "grad_norm", "update", "curve", "participation", "memory"):
            assert check(case, name)["status"] == "pass", (case["id"], name)
        assert case["precision"] != "fp64" or case["metrics"]["gradient_error"] < 1e-12


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    return run(tmp_path_factory.mktemp("smoke"), "smoke", "--engine", "jax", "--python", JAX_PYTHON)


@needs_jax
def test_the_smoke_suite_passes(smoke):
    assert_all_pass(smoke)
    assert holds_only_reports(smoke.folder)
    assert {"jax", "optax"} <= smoke.report["environment"]["versions"].keys()


@needs_jax
def test_each_device_has_its_share_of_the_rows_and_of_the_state(smoke):
    ranks = {case["layout"]: case["ranks"] for case in smoke.cases if case["precision"] == "fp32"}
    whole = ranks["ddp=2"][0]["parameter_bytes"]
    for layout, rows, weights in [("ddp=2", 2, 1), ("tp=2", 1, 2), ("fsdp=4", 4, 4), ("hsdp=2x2", 4, 2)]:
        for rank in ranks[layout]:
            assert rank["tokens"] == 16 * 32 / rows
            assert rank["parameter_bytes"] == pytest.approx(whole / weights, rel=0.01)
            assert rank["optimizer_bytes"] == pytest.approx(2 * whole / weights, rel=0.01)
            assert rank["peak_memory_bytes"] > rank["resting_memory_bytes"] > 4 * rank["parameter_bytes"]


@needs_jax
def test_a_process_for_each_device_passes_with_uneven_rows_and_tied_stages(tmp_path):
    cases = [
        {"layout": "fsdp=2,accumulate=2", "precision": "bf16"},
        {"layout": "tp=2,sp=on,recompute=on", "freeze": ["*.norm.*"]},
        {"layout": "pp=2,ddp=2,zero=1,order=dp-pp", "model": "gpt2-tiny", "dropout": 0.1, "packing": True},
    ]
    result = run_cases(tmp_path, [SMALL | {"processes": "per-device"} | case for case in cases], "--python", JAX_PYTHON)
    assert_all_pass(result)
    assert {case["backend"] for case in result.cases} == {"gloo"}


@needs_jax
def test_idle_devices_are_named_and_the_rest_says_why_it_cannot_run(tmp_path):
    cases = [
        {"layout": "ddp=2,pp=2,order=dp-pp", "inject": "dp-ignored"},
        # XLA would sum these gradients in bf16.
        {"layout": "ddp=4", "model": "mlp-tiny", "precision": "bf16"},
        {"layout": "pp=2,tp=2,schedule=interleaved", "layers": 4, "sketch": True, "optimizer": "sgd"},
    ]
    refused = {
        "no loss scaling": {"layout": "ddp=4", "precision": "fp16"},
        "no mixture": {"layout": "ddp=4", "model": "moe-tiny"},
        "zero-bubble": {"layout": "pp=2,ddp=2,schedule=zero-bubble"},
        "wrap has no effect": {"layout": "fsdp=4,wrap=whole"},
    }
    result = run_cases(tmp_path, [SMALL | case for case in [*cases, *refused.values()]], "--python", JAX_PYTHON)
    assert [case["status"] for case in result.cases] == ["fail", "pass", "pass"] + ["unsupported"] * 4, result.output
    assert findings(result.cases[0])["idle-ranks"]["ranks"] == [2, 3]
    assert [rank["tokens"] for rank in result.cases[0]["ranks"]] == [77, 77, 0, 0]
    assert all(why in case["findings"][0]["message"] for why, case in zip(refused, result.cases[3:], strict=True))


@needs_jax
def test_bench_times_it_beside_the_native_engine_with_a_timeline(tmp_path):
    arguments = ["--engine", "native,jax", "--model", "mlp-tiny", "--layout", "single", "--seconds", 0.1, "--timeline"]
    result = run(tmp_path, *arguments, "--python", JAX_PYTHON, command="bench")
    assert result.status == 0, result.output
    assert "figures over another's" in result.output
    timeline = json.loads((tmp_path / result.cases[1]["bench"]["timeline"]).read_text())
    assert {"forward and backward", "clip and update"} <= {event["name"] for event in timeline["traceEvents"]}


def test_without_jax_only_an_optional_case_is_as_expected(tmp_path):
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    cases = [{"engine": "jax", "layout": "ddp=2", "optional": True}, {"engine": "jax", "layout": "tp=2"}]
    result = run_cases(tmp_path, cases, "--python", bare)
    assert [(case["status"], case["as_expected"]) for case in result.cases] == [
        ("unsupported", True), ("unsupported", False),
    ]  # fmt: skip
    assert "has no JAX or Optax" in findings(result.cases[1])["no-python"]["message"]
    # Who asks for the engine wants it to run.
    assert run_cases(tmp_path, cases[:1], "--python", bare, "--engine", "jax", "--overwrite").status == 3


def test_another_engine_on_the_command_line_leaves_optional_cases_out(tmp_path):
    listed = isograd("run", "repro/idle-gpus", "--engine", "native", "--list").stdout.split()
    assert [name.rpartition(".")[2] for name in listed] == ["plain", "healthy", "ignored"]
    done = isograd("run", write_suite(tmp_path, [{"engine": "jax", "optional": True}]), "--engine", "native")
    assert (done.returncode, "optional ones of other engines" in done.stderr) == (2, True)


def test_only_this_engine_has_processes():
    done = isograd("run", "--layout", "ddp=2", "--set", "processes=one")
    assert done.returncode == 2
    assert "only the jax engine has it" in done.stderr
