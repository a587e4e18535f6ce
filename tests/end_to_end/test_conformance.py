"""Sound layouts pass, on real ranks."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest
from driver import NO_ROOM, ROOT, check, holds_only_reports, isograd, run, run_cases

THRIFTY = {"ddp=2": "ddp=2,recompute=on", "tp=2": "tp=2,sp=on", "pp=2,schedule=gpipe": "pp=2,schedule=1f1b"}


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    result = run(tmp_path_factory.mktemp("smoke"), "smoke")
    assert len(result.cases) == 18, result.output
    return result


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


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    """The results of several tests' cases. They are one suite, so that each number of ranks is started once."""
    folder = tmp_path_factory.mktemp("groups")
    (folder / "my text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    draw = [sys.executable, ROOT / "scripts/random_suite.py", "--cases", "30", "--precisions", "fp64"]
    nightly = run(folder / "nightly", "nightly", "--filter", "native.*", "--shard", "3/11", env=NO_ROOM)
    short = {"steps": 1, "timed_steps": 0, "name": "memory"}
    given = {
        "memory": [{"layout": layout, **short} for pair in THRIFTY.items() for layout in pair],
        "random": json.loads(subprocess.check_output(draw))["cases"],
        "nightly": [case["config"] for case in nightly.cases],
        "all axes": [{"model": "moe-tiny", "layout": "pp=2,fsdp=2,ep=2,cp=2,tp=2", "precision": "fp64"}],
        "text": [{"layout": "ddp=2", "data": "my text.txt", "steps": 8}],
    }
    results = iter(run_cases(folder, [case for cases in given.values() for case in cases], cwd="/").cases)
    return {name: [next(results) for _ in cases] for name, cases in given.items()}


def passed(cases):
    assert cases
    assert {case["id"]: case["findings"] for case in cases if case["status"] != "pass"} == {}
    return cases


def test_recomputation_sequence_parallelism_and_1f1b_each_save_memory(groups):
    peaks = {case["layout"]: case["metrics"]["peak_memory_bytes"] for case in passed(groups["memory"])}
    for plain, thrifty in THRIFTY.items():
        assert peaks[thrifty] < peaks[plain]


def test_random_layouts_shapes_and_batches_pass_in_fp64(groups):
    assert {check(case, "traffic")["status"] for case in passed(groups["random"])} == {"pass"}


def test_experts_under_all_axes_are_within_1e_12_and_hold_what_plan_says(groups):
    [case] = passed(groups["all axes"])
    assert case["metrics"]["gradient_error"] < 1e-12
    for rank in case["ranks"]:
        assert all(
            rank[kind] == rank["planned"][kind] for kind in ("parameter_bytes", "gradient_bytes", "optimizer_bytes")
        )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--model moe-tiny --layout ep=2", "fsdp=2,ep=2"),
        ("--model moe-tiny --layout ddp=3,ep=3", "8 experts"),
        ("--layout ddp=2,ep=2", "has no experts"),
        ("--set top_k=2", "has no experts"),
        ("--model moe-tiny --set top_k=9", "8 experts"),
        ("--layout cp=3", "seq_len=36"),
        ("--layout cp=8,attention=all-to-all", "attention=ring"),
        ("--layout cp=2,attention=ulysses", "ring or all-to-all"),
        ("--set loss_scale=1024", "precision=fp16"),
        ("--precision fp16 --set loss_scale=1000", "use 512"),
    ],
)
def test_what_experts_cuts_and_scalers_rule_out_is_refused_with_its_fix(words, said):
    done = isograd("plan", *words.split())
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


def test_a_sample_of_the_nightly_suite_passes(groups):
    assert len(passed(groups["nightly"])) >= 30


def test_a_text_file_beside_the_suite_is_trained_on(groups):
    [case] = passed(groups["text"])
    assert case["curve"][-1]["loss"] < case["curve"][0]["loss"] / 2


@pytest.mark.every_release
def test_the_same_case_twice_gives_the_same_bits(tmp_path):
    cases = [
        {"layout": "pp=2,fsdp=2,tp=2,sp=on", "model": "gpt2-tiny", "precision": "bf16", "dropout": 0.1},
        {"layout": "ddp=3"},
    ]

    def evidence(name):
        (tmp_path / name).mkdir()
        result = run_cases(tmp_path / name, cases, "--keep-traces", "--set", "timed_steps=0")
        assert result.status == 0, result.output
        files = {
            p.relative_to(result.folder): p.read_bytes() for p in result.folder.glob("cases/*/step-*/*.safetensors")
        }
        return [case["curve"] for case in result.cases], files

    first = evidence("first")
    assert len(first[1]) == 4 * (8 + 3)
    assert evidence("second") == first
