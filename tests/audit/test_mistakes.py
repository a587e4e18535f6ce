"""What `isograd audit` says of sound scripts, and of each kind of mistake that it can see."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver import check
from jobs import audit, codes


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """Two at a time, since each spends half of its time in one process."""
    lines = [item.callspec.params["line"] for item in request.session.items if item.path == request.path]
    pool = ThreadPoolExecutor(min(2, len(os.sched_getaffinity(0))))
    yield {line: pool.submit(audit, tmp_path_factory.mktemp("job"), line) for line in lines}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def result(started, line):
    return started[line].result()


@pytest.mark.parametrize(
    ("line", "checks", "factor"),
    [
        ("long_job.py --steps 100 --bf16", "replicas reduction clipping update data devices cost", 0.5),
        ("-n 1 long_job.py", "reduction clipping update devices", 1),
        ("-n 4 wrapped.py --wrap fsdp --tp 2 --sp --tied --recompute", "replicas reduction update data devices", 0.5),
        ("wrapped.py --wrap flat-views --mixed --frozen --evaluate --accumulate 2", "reduction clipping update", 0.5),
        ("wrapped.py --wrap zero --model batchnorm --optimizer sgd", "replicas reduction clipping update", 0.5),
        ("wrapped.py --compile module --mistake compresses", "replicas reduction clipping update", 0.5),
        ("scaled.py --lumpy --fused --two", "replicas reduction clipping update", 0.5),
        ("pipeline.py --tied --unnamed", "replicas reduction update", 1),
        ("flat_zero.py --copied --undeclared", "replicas update", None),
        ("megatron.py --undeclared --rounds", "replicas reduction", 1),
        ("adversarial.py", "replicas reduction update", 0.5),
        # It cannot know that the author meant a mean.
        ("wrapped.py --mistake sum-not-mean", "replicas reduction", 1),
    ],
)
def test_sound_jobs_are_checked_in_silence(result, checks, factor):
    [case] = result.cases
    assert (result.status, codes(result), codes(result, warnings=True)) == (0, [], [])
    assert [name for name in ["finite", *checks.split()] if check(case, name)["status"] == "not_run"] == []
    assert case["audit"]["reduction_factor"] == (factor and pytest.approx(factor, rel=0.01))


@pytest.mark.parametrize(
    ("line", "code", "evidence"),
    [
        ("wrapped.py --mistake norm-grads-local --wrap none --tp 2 --sp", "replicas-differ", "blocks.0.norm1.weight"),
        ("-n 3 wrapped.py --mistake bit-flip", "replicas-differ", "as on rank 1"),
        ("pipeline.py --mistake tied-unsynced --tied", "replicas-differ", "embed.weight"),
        ("flat_zero.py --mistake stale-gather --copied", "replicas-differ", "a gather after the update"),
        ("megatron.py --rounds --mistake decays-on-one-rank", "replicas-differ", "weight differ"),
        ("long_job.py --mistake own-init", "replicas-differ", "from the start"),
        ("scaled.py --mistake local-overflow", "skips-differ", "rank 1 skips it"),
        ("wrapped.py --mistake last-microbatch-only --accumulate 2", "partial-batch", "once a micro-batch"),
        ("flat_zero.py --mistake last-microbatch-only", "partial-batch", "last backward pass alone"),
        ("flat_zero.py --mistake shard-padding", "gradient-mismatch", "misplaces"),
        ("by_hand.py --mistake experts-unaveraged", "gradient-scale", "0.5 times"),
        ("pipeline.py --library --mistake rescales", "accumulation-rescaled", "divided by 4"),
        ("pipeline.py --mistake clip-per-stage", "clip-norm", "its own stage"),
        ("-n 4 wrapped.py --mistake clip-counts-replicas --wrap hsdp", "clip-norm", "every copy counts"),
        ("tp_plan.py --mistake clips-shards", "clip-norm", "its own stage or shards"),
        ("long_job.py --mistake clips-before-reducing", "clip-norm", "before those are reduced"),
        ("scaled.py --mistake clips-scaled", "clip-before-unscale", "scaler.unscale_"),
        ("noisy.py --mistake stale-optimizer", "stale-optimizer", "embed.weight"),
        ("long_job.py --mistake wrong-kernel", "update-mismatch", "its optimizer's rule"),
        ("wrapped.py --mistake resume-loses-step", "resume-mismatch", "is 0, and was 1"),
        ("loaders.py --mistake no-sampler", "repeated-samples", "ranks 0 and 1"),
        ("functional.py --mistake same-batch", "repeated-samples", "ranks 0 and 1"),
        ("noisy.py --data stream --same_seed", "shared-noise", "noisy.py:"),
        ("noisy.py --data stream --dropout 0.1 --recompute --mistake redraws", "masks-redrawn", '"block.2"'),
        ("loaders.py --mistake dp-ignored", "idle-ranks", "rank 1 of 2"),
    ],
)
def test_mistakes_are_named(result, code, evidence):
    assert (result.status, codes(result)) == (1, [code])
    assert evidence in result.cases[0]["findings"][0]["message"]


LATE = {
    "bypasses": ("replicas-differ", "never reduced"),
    "clamps-on-one-rank": ("replicas-differ", "head.weight"),
    "own-rate": ("update-mismatch", "lr is"),
    "steps-twice": ("update-mismatch", "more than once"),
    "new-optimizer": ("update-mismatch", "made anew"),
    "resets-state": ("update-mismatch", '"exp_avg"'),
    "never-zeroes": ("gradients-kept", "zero_grad()"),
    "zeroes-too-soon": ("partial-batch", "between the two"),
    "nan": ("non-finite", "NaN"),
    "no-set-epoch": ("order-repeats", "set_epoch"),
    "stateful-recompute": ("recompute-differs", '"block'),
    "wrong-product": ("baseline-inexact", "on rank 1"),
}


@pytest.mark.parametrize("line", [f"long_job.py --steps 600 --since 500 --mistake {mistake}" for mistake in LATE])
def test_a_mistake_that_begins_at_step_500_is_found_within_100(result, line):
    (code, evidence), finding = LATE[line.split()[-1]], result.cases[0]["findings"][0]
    assert (result.status, finding["code"], finding["step"] >= 500) == (1, code, True)
    assert evidence in finding["message"]
