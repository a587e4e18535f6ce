"""Sound layouts pass, on real ranks."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest
from driver import ROOT, check, holds_only_reports, isograd, run, run_cases


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    return run(tmp_path_factory.mktemp("smoke"), "smoke")


@pytest.mark.every_release
def test_the_smoke_suite_passes_every_check_and_leaves_only_its_report(smoke):
    assert smoke.status == 0, smoke.output
    for case in smoke.cases:
        assert {entry["status"] for entry in case["checks"] if entry["name"] != "balance"} == {"pass"}
    assert holds_only_reports(smoke.folder)


@pytest.mark.every_release
def test_fp64_gradients_are_within_1e_12_for_three_steps(smoke):
    cases = [case for case in smoke.cases if case["precision"] == "fp64"]
    assert len(cases) == 8
    for case in cases:
        assert len(case["gradients"]) == 39
        for gradient in case["gradients"]:
            assert len(gradient["relative_error"]) == 3
            assert max(gradient["relative_error"]) < 1e-12


def test_every_rank_has_measurements(smoke):
    for case in smoke.cases:
        assert case["metrics"]["tokens_per_second"] > 0
        assert [rank["rank"] for rank in case["ranks"]] == list(range(case["world_size"]))
        for rank in case["ranks"]:
            assert min(rank["tokens"], rank["compute_share"], rank["wait_share"]) > 0
            assert rank["compute_share"] + rank["wait_share"] <= 1 + 1e-9
            assert rank["peak_memory_bytes"] > rank["resting_memory_bytes"] > 0
            assert rank["bytes_sent"] == pytest.approx(rank["planned"]["bytes_sent"])


@pytest.mark.every_release
def test_zero_stages_hold_what_plan_says_and_each_lowers_the_peak(tmp_path):
    keys = {"model": "llama-small", "batch": 4, "seq_len": 32, "steps": 1, "timed_steps": 0}
    result = run_cases(tmp_path, [{"layout": f"ddp=4,zero={stage}", **keys} for stage in range(4)], "--device", "cpu")
    assert result.status == 0, result.output
    plans = json.loads(isograd("plan", tmp_path / "suite.json", "--json").stdout)["cases"]
    kinds = ["parameter_bytes", "gradient_bytes", "optimizer_bytes"]
    for case, plan in zip(result.cases, plans, strict=True):
        [predicted] = plan["predictions"]
        for rank in case["ranks"]:
            assert [rank[kind] for kind in kinds] == [predicted[kind] for kind in kinds]
            # The allocator's own count shows that nothing else is held.
            assert rank["resting_memory_bytes"] == pytest.approx(sum(rank[kind] for kind in kinds), rel=0.01)
    assert all(a > b for a, b in pairwise(case["metrics"]["peak_memory_bytes"] for case in result.cases))


def test_recomputation_sequence_parallelism_and_1f1b_each_save_memory(tmp_path):
    pairs = [("ddp=2", "ddp=2,recompute=on"), ("tp=2", "tp=2,sp=on"), ("pp=2,schedule=gpipe", "pp=2,schedule=1f1b")]
    result = run_cases(
        tmp_path, [{"layout": layout, "steps": 1, "timed_steps": 0} for pair in pairs for layout in pair]
    )
    peaks = {case["layout"]: case["metrics"]["peak_memory_bytes"] for case in result.cases}
    for plain, thrifty in pairs:
        assert peaks[thrifty] < peaks[plain]


def test_random_layouts_shapes_and_batches_pass_in_fp64(tmp_path):
    command = [sys.executable, ROOT / "scripts/random_suite.py", "--cases", "30", "--precisions", "fp64"]
    (tmp_path / "random.json").write_bytes(subprocess.check_output(command))
    result = run(tmp_path / "out", tmp_path / "random.json")
    assert result.status == 0, result.output
    assert {check(case, "traffic")["status"] for case in result.cases} == {"pass"}


def test_a_sample_of_the_nightly_suite_passes(tmp_path):
    result = run(tmp_path, "nightly", "--filter", "native.*", "--shard", "3/11")
    assert result.status == 0, result.output


@pytest.mark.every_release
def test_the_same_case_twice_gives_the_same_bits(tmp_path):
    cases = [
        {"layout": "pp=2,fsdp=2,tp=2,sp=on", "model": "gpt2-tiny", "precision": "bf16", "dropout": 0.1},
        {"layout": "ddp=3"},
    ]

    def evidence(name):
        (tmp_path / name).mkdir()
        result = run_cases(tmp_path / name, cases, "--keep-traces")
        files = {
            p.relative_to(result.folder): p.read_bytes() for p in result.folder.glob("cases/*/step-*/*.safetensors")
        }
        return [case["curve"] for case in result.cases], files

    first = evidence("first")
    assert len(first[1]) == 4 * (8 + 3)
    assert evidence("second") == first


def test_a_text_file_beside_the_suite_is_trained_on(tmp_path):
    (tmp_path / "my text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    result = run_cases(tmp_path, [{"layout": "ddp=2", "data": "my text.txt", "steps": 8}], cwd="/")
    assert result.status == 0, result.output
    curve = result.cases[0]["curve"]
    assert curve[-1]["loss"] < curve[0]["loss"] / 2
