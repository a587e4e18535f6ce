"""Planted faults are caught, explained, and reproduced."""

import os
import subprocess

import pytest
from driver import NO_ROOM, check, read_report, run, run_cases

SMALLER = ["--model", "llama-tiny", "--set", "seq_len=8"]


def on_one_core():
    """isograd then knows that the ranks share a core, and judges their balance by CPU time, which no load changes."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The whole suite. Only the slow rank and its twin gate on their balance."""
    return [
        run(tmp_path_factory.mktemp("faults"), "faults", "--filter", "!(*slow-rank*)"),
        run(tmp_path_factory.mktemp("slow"), "faults", "--filter", "*slow-rank*", preexec_fn=on_one_core),
    ]


@pytest.fixture(scope="module")
def planted(runs):
    cases = {case["config"]["inject"]: case for done in runs for case in done.cases if "inject" in case["config"]}
    assert len(cases) >= 45
    return cases


def test_every_fault_is_caught_and_every_twin_passes(runs, planted):
    for done in runs:
        assert done.status == 0, done.output
    assert sum(done.report["summary"]["pass"] for done in runs) == len(planted)
    for case in planted.values():
        assert [f["code"] in case["expected_findings"] for f in case["findings"] if not f["warning"]] == [True]
        assert any((done.folder / case["folder"] / "trace.json").exists() for done in runs)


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
        ("experts-not-averaged", "All are experts', and 2 is the ep degree", None),
        ("expert-norms-averaged", "the mean of the 2 ep ranks' squares", [0, 1]),
        ("router-grads-local", "its gradient of a router is partial", None),
        ("router-detached", "first goes wrong in layers.3.moe", None),
        ("dispatch-grads-sliced", "slices where it should sum", None),
        ("idle-expert-not-stepped", "idle experts, which got no token", None),
        ("balance-per-rank", "rank 0 counts 512 of the 1024 choices", None),
        ("ring-stale-kv", "across the 2 cp ranks", None),
        ("positions-local", "start at 0 in each piece", None),
        ("documents-merged", "across the boundaries", None),
        ("labels-shifted-after-cut", "the last target of each piece", None),
        ("context-averaged-twice", "the cp degree", None),
        ("overflow-seen-locally", "skipped by rank 0", [1]),
        ("clip-before-unscale", "8192 times too small", None),
        ("amax-per-shard", "scaled by its own largest magnitude", [0, 1]),
        ("muon-on-shards", "Muon on each rank's own shard", None),
        ("reduce-in-bf16", "nothing but bf16 numbers", None),
    ],
)
def test_the_finding_names_the_cause(planted, fault, words, ranks):
    finding = planted[fault]["findings"][0]
    assert words in finding["message"]
    assert ranks is None or finding["ranks"] == ranks


def reproduced(case, folder, env):
    folder.mkdir()
    done = subprocess.run(case["reproduce"], shell=True, cwd=folder, env=os.environ | env, capture_output=True)
    [again] = read_report(next((folder / "runs").iterdir()))["cases"]
    return done.returncode, again


def test_each_reproduce_line_names_the_same_case(planted, tmp_path):
    for fault, case in planted.items():
        _, again = reproduced(case, tmp_path / fault, NO_ROOM)
        assert again["config"] | {"expect": case["config"]["expect"]} == case["config"]


# The ranks get only the config, so one fault for each way of planting stands for the others: in the plan, a policy, the
# communicator, the engine, a checkpoint, a preloaded library and the process.
@pytest.mark.parametrize(
    "fault",
    [
        "clip-per-stage",
        "dropout-same-mask",
        "shard-padding",
        "bit-flip",
        "resume-loses-step",
        "coarse-matmul",
        "rank-dies",
    ],
)
def test_a_reproduce_line_fails_in_the_same_way(planted, tmp_path, fault):
    case = planted[fault]
    status, again = reproduced(case, tmp_path / fault, {})
    assert status == {"fail": 1, "error": 3}[case["status"]]
    keys = ("code", "ranks", "tensors", "step")
    assert [again["findings"][0][key] for key in keys] == [case["findings"][0][key] for key in keys]


def test_ignored_data_parallelism_fails_though_the_numbers_are_right(planted):
    case = planted["dp-ignored"]
    assert (case["layout"], case["status"]) == ("pp=4,ddp=2,order=dp-pp", "fail")
    assert [(f["code"], f["ranks"]) for f in case["findings"] if not f["warning"]] == [("idle-ranks", [4, 5, 6, 7])]
    for name in ("coverage", "init", "baseline", "loss", "replicas", "gradients", "grad_norm", "update", "curve"):
        assert check(case, name)["status"] == "pass"


@pytest.mark.parametrize(
    ("keys", "finding", "words"),
    [({}, "leak", "PASS (unexpected)"), ({"inject": "leak"}, "gradient-scale", "FAIL (unexpected)")],
)
def test_an_expectation_that_is_not_met_fails_the_run(tmp_path, keys, finding, words):
    expect = {"status": "fail", "finding": finding, "reason": "a known bug"}
    result = run_cases(tmp_path, [{"model": "mlp-tiny", "seq_len": 8, "expect": expect, **keys}])
    assert result.status == 1
    assert words in result.output
    assert "a known bug" in result.output


@pytest.mark.parametrize(
    ("suite", "arguments", "answers"),
    [
        ("idle-gpus", [], ["ignored: ranks 4 to 7 computed nothing", "healthy: all 8 ranks work, on up to 512 tokens"]),
        ("pp-zero", SMALLER, ["[0,1] [2,3]", "[0,2] [1,3]", "All 4 layouts ran", "peak memory is"]),
        ("fsdp-wrap", SMALLER, ["peak memory is", "exposed communication"]),
        ("ddp-tp", [], ["[0,2,4,6] [1,3,5,7]", "All 6 layouts ran"]),
    ],
)
def test_a_reproduction_states_its_answer(tmp_path, suite, arguments, answers):
    result = run(tmp_path, f"repro/{suite}", *arguments)
    assert result.status == 0, result.output
    text = " ".join(result.output.split())
    for answer in answers:
        assert answer in text
    shared = sum(case["oversubscribed"] for case in result.cases)
    shows_speed = suite in ("idle-gpus", "fsdp-wrap")
    assert ("no conclusion is drawn from their times" in text) == (shows_speed and shared > 0)
    assert ("the speed of" in text) == (shows_speed and len(result.cases) - shared > 1)
