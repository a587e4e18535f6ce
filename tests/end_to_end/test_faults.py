"""Planted faults are caught, explained, and reproduced."""

import subprocess

import pytest
from driver import check, read_report, run, run_cases


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return run(tmp_path_factory.mktemp("faults"), "faults")


def planted(faults):
    return {case["config"]["inject"]: case for case in faults.cases if "inject" in case["config"]}


def test_every_fault_is_caught_and_every_twin_passes(faults):
    assert faults.status == 0, faults.output
    assert faults.report["summary"]["pass"] == len(planted(faults)) == 27
    for case in planted(faults).values():
        assert [f["code"] in case["expected_findings"] for f in case["findings"] if not f["warning"]] == [True]
        assert (faults.folder / case["folder"] / "trace.json").exists()


@pytest.mark.parametrize(
    ("fault", "words", "ranks"),
    [
        ("sum-not-mean", "4.000 times the reference's at step 0. 4 is the dp_shard degree", None),
        ("averaged-twice", "divided by it once too often", None),
        ("scaled-per-stage", "0.125 on stage 0, 0.250 on stage 1, 0.500 on stage 2", None),
        ("mean-of-means", "each of 8 micro-batches weighs the same", None),
        ("last-microbatch-only", "the last micro-batch alone", None),
        ("same-batch", "rows 4 to 15", None),
        ("replicas-unsynced", "along the dp_replicate axis", None),
        ("norm-grads-local", "9 of 39 gradients differ at step 0 (layers.0.attn.norm.weight", None),
        ("tied-unsynced", "(embed.weight), among ranks 0 and 1, along the pp axis", None),
        ("bias-per-rank", "bias times 2, the tp degree", None),
        ("dropout-same-mask", "no known pattern fits", None),
        ("recompute-new-mask", "after layers.3.mlp.out.weight are right", None),
        ("shard-padding", "only in the pieces of ranks 1 and 2", [1, 2]),
        ("clip-per-stage", "its own stage's gradients", None),
        ("clip-counts-replicas", "2 is the dp_replicate degree", None),
        ("decay-flattened", "an update with weight decay", None),
        ("stale-gather", "the previous step's", None),
        ("resume-loses-step", "step count of 1, not 2", None),
        ("bit-flip", "A single element", [1]),
        ("coarse-matmul", "TF32", None),
        ("slow-rank", "late at every step", [1]),
        ("sync-every-microbatch", "4 times as much", None),
        ("skipped-collective", "rank 2", [2]),
        ("send-before-receive", "deadlock", [0, 1]),
        ("rank-dies", "signal 9", [1]),
    ],
)
def test_the_finding_names_the_cause(faults, fault, words, ranks):
    finding = planted(faults)[fault]["findings"][0]
    assert words in finding["message"]
    assert ranks is None or finding["ranks"] == ranks


def test_each_reproduce_line_fails_in_the_same_way(faults, tmp_path):
    for fault, case in planted(faults).items():
        (tmp_path / fault).mkdir()
        done = subprocess.run(["sh", "-c", case["reproduce"]], cwd=tmp_path / fault, capture_output=True, text=True)
        assert done.returncode == {"fail": 1, "error": 3}[case["status"]], done.stderr
        [again] = read_report(next((tmp_path / fault / "runs").iterdir()))["cases"]
        assert again["config"] | {"expect": case["config"]["expect"]} == case["config"]
        assert [again["findings"][0][key] for key in ("code", "ranks", "tensors", "step")] == [
            case["findings"][0][key] for key in ("code", "ranks", "tensors", "step")
        ]


def test_ignored_data_parallelism_fails_though_the_numbers_are_right(tmp_path):
    result = run(tmp_path, "--model", "llama-tiny", "--layout", "ddp=2,pp=4,order=dp-pp", "--inject", "dp-ignored")
    [case] = result.cases
    assert result.status == 1
    assert [(f["code"], f["ranks"]) for f in case["findings"] if not f["warning"]] == [("idle-ranks", [4, 5, 6, 7])]
    for name in ("coverage", "init", "baseline", "loss", "replicas", "gradients", "grad_norm", "update", "curve"):
        assert check(case, name)["status"] == "pass"


@pytest.mark.parametrize(
    ("keys", "finding", "words"),
    [({}, "leak", "PASS (unexpected)"), ({"inject": "leak"}, "gradient-scale", "FAIL (unexpected)")],
)
def test_an_expectation_that_is_not_met_fails_the_run(tmp_path, keys, finding, words):
    result = run_cases(tmp_path, [{**keys, "expect": {"status": "fail", "finding": finding, "reason": "a known bug"}}])
    assert result.status == 1
    assert words in result.output
    assert "a known bug" in result.output


@pytest.mark.parametrize(
    ("suite", "arguments", "answers"),
    [
        ("idle-gpus", [], ["ignored: ranks 4 to 7 computed nothing", "healthy: all 8 ranks work, on up to 512 tokens"]),
        ("pp-zero", ["--model", "llama-tiny"], ["[0,1] [2,3]", "[0,2] [1,3]", "All 4 layouts ran", "peak memory is"]),
        ("fsdp-wrap", ["--model", "llama-tiny"], ["peak memory is", "exposed communication"]),
        ("ddp-tp", [], ["[0,2,4,6] [1,3,5,7]", "All 6 layouts ran"]),
    ],
)
def test_a_reproduction_states_its_answer(tmp_path, suite, arguments, answers):
    result = run(tmp_path, f"repro/{suite}", *arguments)
    assert result.status == 0, result.output
    text = " ".join(result.output.split())
    for answer in answers:
        assert answer in text
    if all(case["oversubscribed"] for case in result.cases):
        assert "times the speed" not in text
