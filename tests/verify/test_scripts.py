"""`isograd verify` on whole scripts. Each takes about ten seconds, so those marked `more` need ISOGRAD_MORE_TESTS=1."""

import os
import shlex

import pytest
from driver import ROOT, check, holds_only_reports, run

SCRIPTS = ROOT / "tests/verify/scripts"
SKIP = pytest.mark.skipif(not os.environ.get("ISOGRAD_MORE_TESTS"), reason="set ISOGRAD_MORE_TESTS=1")


def more(*values):
    return pytest.param(*values, marks=SKIP)


def every_release(*values):
    return pytest.param(*values, marks=pytest.mark.every_release)


def verify(folder, line):
    arguments = shlex.split(line)
    result = run(folder, *([] if "-n" in arguments else ["-n", 2]), *arguments, command="verify", cwd=SCRIPTS)
    print(result.output)
    return result


def codes(result, warnings):
    return [finding["code"] for finding in result.cases[0]["findings"] if finding["warning"] == warnings]


@pytest.mark.parametrize(
    ("line", "notices"),
    [
        ("../../../examples/ddp.py", []),
        ("wrapped.py --model conv --accumulate 2 --frozen --optimizer sgd --evaluate", []),
        ("wrapped.py --wrap zero --autocast --dropout 0.1", ["dropout-off"]),
        every_release("-n 4 wrapped.py --wrap fsdp --tp 2 --sp --tied --recompute", []),
        ("wrapped.py --compile module", []),
        ("--accept batchnorm wrapped.py --model batchnorm", ["batchnorm-frozen"]),
        ("pipeline.py --tied", []),
        ("flat_zero.py", []),
        ("megatron.py", []),
        ("--baseline-args '--batch 8' loaders.py --batch 4 --workers 1 --steps 2 --two", ["fewer-steps"]),
        every_release("scaled.py --lumpy", ["steps-skipped"]),
        more("scaled.py --lumpy --fused --unclipped", ["steps-skipped"]),
        more("scaled.py --lumpy --two", ["steps-skipped"]),
        more("scaled.py --wrap fsdp --fused", ["steps-skipped"]),
        more("-n 3 wrapped.py --model conv --wrap fsdp --autocast", []),
        more("wrapped.py --wrap fsdp --mixed --accumulate 2 --evaluate", []),
        more("-n 4 wrapped.py --wrap hsdp --fp64", []),
        more("wrapped.py --wrap none --tp 2", []),
        more("-n 4 wrapped.py --tp 2", []),
        more("wrapped.py --wrap none --tp 2 --sp --autocast", []),
        more("-n 3 wrapped.py --wrap zero --model conv --batch 10", []),
        more("wrapped.py --compile in-place --wrap fsdp", []),
        more("wrapped.py --compile function", []),
        more("pipeline.py --library", []),
        more("functional.py", []),
        more("-n 3 flat_zero.py --copied", []),
        more("--accept excess-traffic wrapped.py --accumulate 2 --mistake sync-every-microbatch", []),
        more("--baseline-args '--batch 8' loaders.py --mistake clips-by-hand", ["rescaled-by-hand"]),
        more("wrapped.py --mistake slow-rank", ["straggler"]),
    ],
)
def test_sound_scripts_pass(tmp_path, line, notices):
    result = verify(tmp_path, line)
    assert result.status == 0
    assert set(notices) <= set(codes(result, warnings=True)) <= {*notices, "straggler"}
    assert {check(result.cases[0], name)["status"] for name in ("samples", "gradients", "replicas", "update")} == {
        "pass"
    }
    assert holds_only_reports(tmp_path)


def test_models_that_take_turns_pass_though_one_feeds_the_other(tmp_path):
    result = verify(tmp_path, "--steps 4 adversarial.py")
    assert (result.status, check(result.cases[0], "gradients")["status"]) == (0, "pass")


@pytest.mark.parametrize(
    ("line", "code", "evidence"),
    [
        ("../../../examples/ddp_mistake.py", "loss-weighting", "mean of means"),
        ("wrapped.py --mistake sum-not-mean --autocast", "gradient-scale", "2 is the ddp degree"),
        ("wrapped.py --mistake same-batch", "partial-batch", "8 of the batch's 16 reach no rank"),
        ("wrapped.py --mistake resume-loses-step", "update-mismatch", "the step count is 0.0 in the parallel run"),
        ("wrapped.py --mistake sync-every-microbatch --accumulate 2", "excess-traffic", "no_sync"),
        ("wrapped.py --model batchnorm", "batchnorm", "--accept batchnorm"),
        ("wrapped.py --mistake norm-grads-local --wrap none --tp 2 --sp", "replicas-differ", "blocks.0.norm1.weight"),
        every_release("pipeline.py --mistake clip-per-stage", "clip-norm", "its own stage's"),
        ("flat_zero.py --mistake last-microbatch-only", "partial-batch", "last micro-batch alone"),
        ("megatron.py --mistake bias-per-rank", "forward-mismatch", 'from the module "1" on'),
        ("loaders.py --mistake no-sampler", "repeated-samples", "the work of one process"),
        ("loaders.py --mistake dp-ignored", "idle-ranks", "rank 1 of 2"),
        ("unused.py", "gradient-mismatch", "spare"),
        ("scaled.py --mistake local-overflow", "skips-differ", "rank 1 skipped the optimizer's step and rank 0 took"),
        # One process overflows at the scale on which these small gradients settle.
        more("scaled.py --mistake averaged-twice", "gradient-scale", "0.125"),
        more("scaled.py --mistake nan-on-a-rank --fp32", "non-finite", "uses no fp16"),
        more("wrapped.py --mistake averaged-twice --wrap fsdp", "gradient-scale", "divided by it once too often"),
        more("wrapped.py --mistake mean-of-means --autocast", "loss-weighting", "mean of means"),
        more("wrapped.py --mistake last-microbatch-only --accumulate 2", "partial-batch", "zero_grad()"),
        more("-n 4 wrapped.py --mistake replicas-unsynced --wrap hsdp", "replicas-differ", "never reduced"),
        more("-n 4 wrapped.py --mistake clip-counts-replicas --wrap hsdp", "clip-norm", "2 times too large"),
        more("-n 3 wrapped.py --mistake bit-flip", "replicas-differ", "Rank 1 alone"),
        more("pipeline.py --mistake scaled-per-stage", "gradient-scale", "0.250 on stage 0"),
        more("pipeline.py --mistake tied-unsynced --tied", "replicas-differ", "embed.weight and head.weight"),
        more("flat_zero.py --mistake shard-padding", "gradient-mismatch", "pieces of rank 1"),
        more("flat_zero.py --mistake decay-flattened", "update-mismatch", "weight_decay is 0.1 in the parallel run"),
        more("flat_zero.py --mistake stale-gather --copied", "replicas-differ", "parameters differ at step 1"),
        more("functional.py --mistake same-batch", "partial-batch", "reach no rank"),
        # Mistakes that are not among the planted faults.
        more("adversarial.py --mistake critic-unwrapped", "replicas-differ", "never reduced"),
        more("wrapped.py --mistake lr-times-world", "update-mismatch", "lr is 0.006"),
        more("wrapped.py --mistake wrapper-bypassed", "replicas-differ", "never reduced"),
        more("wrapped.py --mistake tie-lost --wrap none --tp 2 --tied", "replicas-differ", "The tie was probably lost"),
        more("megatron.py --mistake no-sum-in-backward", "replicas-differ", "0.weight"),
        more("--baseline-args '--batch 8' loaders.py --mistake empty-buffer", "forward-mismatch", "The buffer table"),
    ],
)
def test_mistakes_fail_and_are_named(tmp_path, line, code, evidence):
    result = verify(tmp_path, line)
    assert (result.status, codes(result, warnings=False)) == (1, [code])
    assert evidence in result.cases[0]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("line", "code", "evidence"),
    [
        ("loaders.py", "not-comparable", "2 times the batch size with --baseline-args"),
        ("--baseline-args '--batch 8' loaders.py --mistake unseeded", "not-comparable", "not seeded"),
        ("megatron.py --undeclared", "not-comparable", "isograd.split"),
        ("loaders.py --mistake raises", "crash", "the loss is haunted"),
        ("loaders.py --mistake never-steps", "no-step", "no optimizer step"),
        ("--timeout 8 loaders.py --mistake sleeps", "hang", "rank 1: in no call, at step 0 (at loaders.py:"),
        ("loaders.py --mistake needs-two", "crash", "--baseline-script"),
        ("scaled.py --iterations 2", "no-step", "skipped every one of the optimizer's steps"),
        more("scaled.py --mistake nan-loss --fused", "no-step", "64 optimizer steps in a row"),
        more("--baseline-args '--batch 8' loaders.py --mistake noise", "not-comparable", "random numbers"),
        more("flat_zero.py --copied --undeclared", "not-comparable", "isograd.flat"),
        more("pipeline.py --unnamed", "not-comparable", "isograd.name"),
        more("wrapped.py --mistake rank-dies", "crash", "rank 1 was killed by signal 9"),
        more("--timeout 8 wrapped.py --mistake skipped-collective", "collective-mismatch", "barrier"),
        more("--timeout 8 pipeline.py --mistake send-before-receive", "hang", "ranks 0 and 1 wait for each other"),
    ],
)
def test_runs_that_cannot_be_judged_say_why_and_exit_3(tmp_path, line, code, evidence):
    result = verify(tmp_path, line)
    assert (result.status, codes(result, warnings=False)) == (3, [code])
    finding = result.cases[0]["findings"][0]
    assert evidence in finding["message"] + finding["details"]
