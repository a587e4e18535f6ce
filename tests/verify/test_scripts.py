"""`isograd verify` on whole scripts."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from driver import ROOT, check, holds_only_reports, run

SCRIPTS = ROOT / "tests/verify/scripts"


def every_release(*values):
    return pytest.param(*values, marks=pytest.mark.every_release)


def verify(folder, line):
    arguments = shlex.split(line)
    return run(folder, *([] if "-n" in arguments else ["-n", 2]), *arguments, command="verify", cwd=SCRIPTS)


def needs_quiet_cores(line):
    return "--timeout" in line or "slow-rank" in line


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """The selected cases, two at a time: a case spends half of its time in one process, which leaves a core idle."""
    items = [item for item in request.session.items if item.path == request.path]
    lines = [line for item in items if not needs_quiet_cores(line := item.callspec.params["line"])]
    pool = ThreadPoolExecutor(min(2, len(os.sched_getaffinity(0))))
    yield {line: pool.submit(verify, tmp_path_factory.mktemp("case"), line) for line in lines}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def result(started, line, tmp_path):
    if needs_quiet_cores(line):
        wait(started.values())
    result = started[line].result() if line in started else verify(tmp_path, line)
    print(result.output)
    return result


def codes(result, warnings):
    return [finding["code"] for finding in result.cases[0]["findings"] if finding["warning"] == warnings]


@pytest.mark.parametrize(
    ("line", "notices"),
    [
        ("../../../examples/ddp.py", []),
        ("wrapped.py --model conv --accumulate 2 --frozen --optimizer sgd --evaluate", []),
        ("wrapped.py --wrap zero --autocast --dropout 0.1", ["shared-masks"]),
        ("wrapped.py --wrap none --tp 2 --dropout 0.1", ["dropout-off"]),
        every_release("-n 4 wrapped.py --wrap fsdp --tp 2 --sp --tied --recompute", []),
        ("wrapped.py --compile module", []),
        ("--accept batchnorm wrapped.py --model batchnorm", ["batchnorm-frozen"]),
        ("pipeline.py --tied", []),
        ("flat_zero.py", []),
        ("megatron.py", []),
        ("--baseline-args '--batch 8' loaders.py --batch 4 --workers 1 --steps 2 --two", ["fewer-steps"]),
        every_release("scaled.py --lumpy", ["steps-skipped"]),
        ("scaled.py --lumpy --fused --unclipped", ["steps-skipped"]),
        ("scaled.py --lumpy --two", ["steps-skipped"]),
        ("scaled.py --wrap fsdp --fused", ["steps-skipped"]),
        ("-n 3 wrapped.py --model conv --wrap fsdp --autocast", []),
        ("wrapped.py --wrap fsdp --mixed --accumulate 2 --evaluate", []),
        ("-n 4 wrapped.py --wrap hsdp --fp64", []),
        ("wrapped.py --wrap none --tp 2", []),
        ("-n 4 wrapped.py --tp 2", []),
        ("wrapped.py --wrap none --tp 2 --sp --autocast", []),
        ("-n 3 wrapped.py --wrap zero --model conv --batch 10", []),
        ("wrapped.py --compile in-place --wrap fsdp", []),
        ("wrapped.py --compile function", []),
        ("pipeline.py --library", []),
        ("functional.py", []),
        ("-n 3 flat_zero.py --copied", []),
        ("--accept excess-traffic wrapped.py --accumulate 2 --mistake sync-every-microbatch", []),
        ("loaders.py --mistake clips-by-hand", []),
        ("loaders.py --mistake unseeded", []),
        ("loaders.py --mistake noise", []),
        every_release("noisy.py --workers 1 --dropout 0.1", []),
        ("noisy.py --accumulate 4", []),
        ("noisy.py --data drawn --dropout 0.1", []),
        ("noisy.py --data drawn --accumulate 4 --dropout 0.1", []),
        ("-n 3 noisy.py --data stream --dropout 0.1 --recompute", []),
        ("--accept loss-weighting noisy.py --mistake mean-of-means", ["loss-weighting"]),
        ("--accept lr-scaled wrapped.py --mistake lr-times-world", ["lr-scaled"]),
        ("wrapped.py --wrap fsdp --optimizer muon", []),
        ("wrapped.py --mistake compresses", []),
        ("by_hand.py --clip 0.01", []),
        ("wrapped.py --mistake norm-first --autocast", []),
        ("context.py", []),
        ("wrapped.py --mistake slow-rank", ["straggler"]),
        every_release("-n 3 wrapped.py --wrap flat --tied --evaluate", []),
        ("wrapped.py --wrap flat-views --mixed --frozen --evaluate", []),
        ("tp_plan.py", []),
        ("--at 11 stateful.py --centre", []),
        ("stateful.py --mistake unread-centre --centre", ["buffers-differ"]),
        ("--at 4 wrapped.py --wrap fsdp", []),
        ("stateful.py --loss gathered", []),
        ("--accept coupled-samples stateful.py --loss local", ["coupled-samples"]),
        ("--at 5 stateful.py --hook power", []),
        ("-n 4 stateful.py --least 2", ["reference-on-ranks"]),
        ("-n 4 --baseline-ranks 2 wrapped.py --wrap fsdp --tp 2 --sp", []),
    ],
)
def test_sound_scripts_pass(result, notices):
    assert result.status == 0
    assert set(notices) <= set(codes(result, warnings=True)) <= {*notices, "straggler"}
    statuses = [check(result.cases[0], name)["status"] for name in ("samples", "gradients", "replicas", "update")]
    assert statuses == ["pass", "pass", "pass", "warn" if "lr-scaled" in notices else "pass"]
    assert holds_only_reports(result.folder)


@pytest.mark.parametrize("line", ["--steps 1 wrapped.py --wrap fsdp --mixed --loaded"])
def test_masters_from_a_16_bit_checkpoint_still_give_a_yardstick(result):
    assert result.status == 0
    assert 0.01 < check(result.cases[0], "baseline")["tolerance_used"] < 0.5


@pytest.mark.parametrize("line", ["--at 2 stateful.py --optimizer Adafactor --average 0"])
def test_an_update_whose_state_cannot_be_handed_on_is_not_a_pass(result):
    assert (result.status, check(result.cases[0], "update")["status"]) == (0, "not_run")
    assert "update-not-judged" in codes(result, warnings=True)


@pytest.mark.parametrize("line", ["--steps 4 adversarial.py"])
def test_models_that_take_turns_pass_though_one_feeds_the_other(result):
    assert (result.status, check(result.cases[0], "gradients")["status"]) == (0, "pass")


@pytest.mark.parametrize(
    ("line", "code", "evidence"),
    [
        ("../../../examples/ddp_mistake.py", "loss-weighting", "mean of means"),
        ("wrapped.py --mistake sum-not-mean --autocast", "gradient-scale", "2 is the ddp degree"),
        ("wrapped.py --mistake same-batch", "partial-batch", "8 of the batch's 16 reach no rank"),
        ("wrapped.py --mistake resume-loses-step", "update-mismatch", "the step count is 0.0 in the parallel run"),
        ("wrapped.py --mistake sync-every-microbatch --accumulate 2", "excess-traffic", "no_sync"),
        ("wrapped.py --model batchnorm", "batchnorm", "All else is right"),
        ("wrapped.py --mistake norm-grads-local --wrap none --tp 2 --sp", "replicas-differ", "blocks.0.norm1.weight"),
        every_release("pipeline.py --mistake clip-per-stage", "clip-norm", "its own stage's"),
        ("flat_zero.py --mistake last-microbatch-only", "partial-batch", "last micro-batch alone"),
        ("megatron.py --mistake bias-per-rank", "forward-mismatch", 'from the module "1" on'),
        ("loaders.py --mistake no-sampler", "repeated-samples", "the work of one process"),
        ("loaders.py --mistake dp-ignored", "idle-ranks", "rank 1 of 2"),
        ("unused.py", "gradient-mismatch", "spare"),
        ("scaled.py --mistake local-overflow", "skips-differ", "rank 1 skipped the optimizer's step and rank 0 took"),
        # One process overflows at the scale on which these small gradients settle.
        ("scaled.py --mistake averaged-twice", "gradient-scale", "0.125"),
        ("scaled.py --mistake nan-on-a-rank --fp32", "non-finite", "uses no fp16"),
        ("wrapped.py --mistake averaged-twice --wrap fsdp", "gradient-scale", "divided by it once too often"),
        ("wrapped.py --mistake mean-of-means --autocast", "loss-weighting", "mean of means"),
        ("wrapped.py --mistake last-microbatch-only --accumulate 2", "partial-batch", "zero_grad()"),
        ("-n 4 wrapped.py --mistake replicas-unsynced --wrap hsdp", "replicas-differ", "never reduced"),
        ("-n 4 wrapped.py --mistake clip-counts-replicas --wrap hsdp", "clip-norm", "2 times too large"),
        ("-n 3 wrapped.py --mistake bit-flip", "replicas-differ", "Rank 1 alone"),
        ("pipeline.py --mistake scaled-per-stage", "gradient-scale", "0.250 on stage 0"),
        ("pipeline.py --mistake tied-unsynced --tied", "replicas-differ", "embed.weight and head.weight"),
        ("flat_zero.py --mistake shard-padding", "gradient-mismatch", "pieces of rank 1"),
        ("flat_zero.py --mistake decay-flattened", "update-mismatch", "weight_decay is 0.1 in the parallel run"),
        ("flat_zero.py --mistake stale-gather --copied", "replicas-differ", "parameters differ at step 1"),
        ("functional.py --mistake same-batch", "partial-batch", "reach no rank"),
        # Mistakes that are not among the planted faults.
        ("adversarial.py --mistake critic-unwrapped", "replicas-differ", "never reduced"),
        ("wrapped.py --mistake lr-times-world", "lr-scaled", "2 times one process's"),
        ("wrapped.py --mistake wrapper-bypassed", "replicas-differ", "never reduced"),
        ("wrapped.py --mistake zeroed-before-step", "partial-batch", "no weight moves"),
        ("flat_zero.py --mistake never-reduced", "partial-batch", "reduce no gradient"),
        ("-n 3 loaders.py --mistake two-alike", "repeated-samples", "ranks 1 and 2 repeat"),
        ("wrapped.py --mistake tie-lost --wrap none --tp 2 --tied", "replicas-differ", "The tie was probably lost"),
        ("megatron.py --mistake no-sum-in-backward", "replicas-differ", "0.weight"),
        ("loaders.py --mistake empty-buffer", "forward-mismatch", "The buffer table"),
        ("noisy.py --data stream --same_seed", "shared-noise", "noisy.py:"),
        ("noisy.py --data stream --dropout 0.1 --recompute --mistake redraws", "masks-redrawn", '"block.1"'),
        ("noisy.py --mistake stale-optimizer", "stale-optimizer", "embed.weight"),
        ("noisy.py --mistake nan", "non-finite", "One process has them too"),
        ("scaled.py --mistake clips-scaled", "clip-before-unscale", "scaler.unscale_"),
        ("by_hand.py --mistake experts-unaveraged", "gradient-scale", "as experts are"),
        ("by_hand.py --clip 0.01 --mistake largest-norm", "clip-norm", "by hand"),
        ("wrapped.py --wrap flat --mistake clips-shards", "clip-norm", "own"),
        ("wrapped.py --wrap flat-views --mistake decay-by-dim", "update-mismatch", "weight_decay is 0 in the parallel"),
        ("tp_plan.py --mistake clips-shards", "clip-norm", "own"),
        ("--at 5 stateful.py --mistake late-sum", "gradient-scale", "at step 6"),
        ("--at 5 stateful.py --mistake state-lost", "update-mismatch", "at step 6"),
        ("stateful.py --mistake stale-average", "average-mismatch", "goes 0.1 of the way"),
        ("stateful.py --mistake nan-average", "average-mismatch", "holds NaN"),
        ("stateful.py --mistake local-centre --centre", "forward-mismatch", "The buffer centre"),
        (
            "stateful.py --mistake backward",
            "gradient-mismatch",
            'through the module "last", and first differs in "middle"',
        ),
        ("stateful.py --hook largest --loss gathered", "compressed-gradients", "All else is right"),
        ("-n 4 --baseline-ranks 2 wrapped.py --mistake sum-not-mean", "gradient-scale", "2.000 times"),
        ("by_hand.py --clip 0.01 --mistake sums", "gradient-scale", "which clipping hides"),
    ],
)
def test_mistakes_fail_and_are_named(result, code, evidence):
    assert (result.status, codes(result, warnings=False)) == (1, [code])
    assert evidence in result.cases[0]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("line", "code", "evidence"),
    [
        ("noisy.py --mistake told-size", "not-comparable", "global batch size with --baseline-args"),
        ("megatron.py --undeclared", "not-comparable", "isograd.split"),
        ("loaders.py --mistake raises", "crash", "the loss is haunted"),
        ("--at 30 stateful.py", "no-step", "ended after 30 optimizer steps"),
        ("loaders.py --mistake never-steps", "no-step", "no optimizer step"),
        ("--timeout 8 loaders.py --mistake sleeps", "hang", "rank 1: in no call, at step 0 (at loaders.py:"),
        ("loaders.py --mistake needs-two", "crash", "--baseline-script"),
        ("scaled.py --steps 2", "no-step", "skipped every one of the optimizer's steps"),
        ("scaled.py --mistake nan-loss --fused", "no-step", "64 optimizer steps in a row"),
        ("flat_zero.py --copied --undeclared", "not-comparable", "isograd.flat"),
        ("pipeline.py --unnamed", "not-comparable", "isograd.name"),
        ("wrapped.py --mistake rank-dies", "crash", "rank 1 was killed by signal 9"),
        ("--timeout 8 wrapped.py --mistake skipped-collective", "collective-mismatch", "barrier"),
        ("--timeout 8 pipeline.py --mistake send-before-receive", "hang", "ranks 0 and 1 wait for each other"),
    ],
)
def test_runs_that_cannot_be_judged_say_why_and_exit_3(result, code, evidence):
    assert (result.status, codes(result, warnings=False)) == (3, [code])
    finding = result.cases[0]["findings"][0]
    assert evidence in finding["message"] + finding["details"]
