"""The arithmetic that an audit's ranks do: sums that add up over any cut, the steps that they choose, their costs."""

import math
import random
import sys
import time

import pytest
import torch
from driver import ROOT

sys.path.insert(0, str(ROOT / "harness/python"))
from isograd.audit.costs import Costs
from isograd.audit.schedule import Schedule, level_of
from isograd.audit.sums import sums_of_part, sums_of_whole
from isograd.trace.steps import Region


@pytest.mark.parametrize("shape", [(7,), (140_000,), (5, 9), (3, 70_000), (2, 3, 50_000), (6, 4, 3, 3)])
def test_the_sums_of_blocks_and_flat_ranges_add_up_to_the_wholes(shape):
    draw = random.Random(len(shape))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for dim, size in enumerate(shape):
        cut, total = draw.randrange(1, size), 0
        for start, length in ((0, cut), (cut, size - cut)):
            block = values.narrow(dim, start, length)
            region = Region.block(shape, [start * (other == dim) for other in range(len(shape))], block.shape)
            middle = draw.randrange(block.numel() + 1)
            for begin, end in ((0, middle), (middle, block.numel())):
                total += sums_of_part(block.reshape(-1)[begin:end], region._replace(begin=begin, end=end))
        assert torch.allclose(total, sums_of_whole(values), rtol=1e-12, atol=1e-9)
    assert float(sums_of_whole(values)[4]) == pytest.approx(float(values.double().square().sum()))


def test_one_bit_of_one_element_changes_every_sum():
    values = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    changed = values.clone()
    changed[17, 5] = changed[17, 5].nextafter(torch.tensor(math.inf))
    gaps = (sums_of_whole(changed) - sums_of_whole(values))[:4].abs()
    assert gaps.tolist() == pytest.approx([float(changed[17, 5] - values[17, 5])] * 4, rel=1e-3)


@pytest.mark.parametrize("level", range(1, 8))
def test_each_run_of_steps_has_one_of_a_level_at_no_fixed_place(level):
    picked = [step for step in range(64 << level) if level_of(step) >= level]
    assert [step >> level for step in picked] == list(range(64))
    assert {step % 2 for step in picked} == {0, 1}


def test_the_checks_of_a_long_step_keep_to_the_overhead():
    schedule = Schedule(0.02)
    for _ in range(3):
        schedule.note_check(0.2, is_taken=True)
    schedule.fit(0.3, 0.0005)
    share = sum(map(schedule.wants, range(4096))) * 0.2 / (4096 * 0.3)
    assert 0.005 < share < 0.02


def test_time_that_a_hook_spends_off_the_cpu_is_not_taken_from_the_ranks_own_work():
    costs = Costs()
    for _ in range(2):
        started = time.thread_time()
        while time.thread_time() - started < 0.02:
            pass
        costs.end_step(spent=10, is_checked=True)
    assert costs.take(torch.device("cpu"))["work_seconds"] > 0
