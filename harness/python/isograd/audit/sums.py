"""Five numbers in fp64 that stand in for a part of a tensor: four sums with random signs, and the sum of its squares.

An element's sign is the product of one for each of its indices in the whole tensor. So the parts' sums add up to the
whole's, however it is cut, and so do those of the ranks' own gradients.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from isograd.pytorch.sketch import Stream
from isograd.trace.steps import Region

SIGNS = 4
_PERIOD = 65521  # Of the signs along a dim.


@cache
def _table(device: torch.device, dim: int) -> Tensor:
    signs = Stream(0, f"audit/{dim}", torch.device("cpu")).signs(0, _PERIOD, SIGNS).T
    return signs.repeat(1, 2).to(device)


def signs_along(device: torch.device, dim: int, start: int, count: int) -> Tensor:
    """[SIGNS, count]."""
    if count > _PERIOD:
        return _table(device, dim)[:, torch.arange(start, start + count, device=device) % _PERIOD]
    return _table(device, dim)[:, start % _PERIOD : start % _PERIOD + count]


def _of_rows(flat: Tensor, begin: int, offset: tuple[int, ...], extent: tuple[int, ...], dim: int) -> Tensor:
    """`flat` has a block's elements from `begin` on. They are widened some rows at a time, to bound the memory."""
    row, end, most = math.prod(extent[1:]), begin + len(flat), 1 << (17 if flat.is_cpu else 22)
    each, rows, total = min(max(1, most // row), _PERIOD), -(-end // row), None
    for first in range(begin // row, rows, each):
        count = min(each, rows - first)
        low, high = max(begin, first * row), min(end, (first + count) * row)
        piece, signs = flat[low - begin : high - begin], signs_along(flat.device, dim, offset[0] + first, count)
        if row > most:
            sums = _of_rows(piece, low - first * row, offset[1:], extent[1:], dim + 1)
            sums[:SIGNS] *= signs[:, 0]
        else:
            wide = piece.double()
            if len(wide) < count * row:
                wide = F.pad(wide, (low - first * row, (first + count) * row - high))
            signed = signs @ wide.view(count, row)
            for inner, (start, size) in enumerate(zip(offset[1:], extent[1:], strict=True), dim + 1):
                signed = (signed.view(SIGNS, size, -1) * signs_along(flat.device, inner, start, size)[..., None]).sum(1)
            sums = torch.cat([signed.view(SIGNS), wide.dot(wide).view(1)])
        total = sums if total is None else total + sums
    return flat.new_zeros(SIGNS + 1, dtype=torch.float64) if total is None else total


def sums_of_part(flat: Tensor, region: Region) -> Tensor:
    """On the values' device, so that nothing waits for it."""
    return _of_rows(flat, region.begin, region.offset or (0,), region.extent or (1,), 0)


def sums_of_whole(values: Tensor) -> Tensor:
    return sums_of_part(values.reshape(-1), Region.whole(values.shape))


def spread_over(values: Tensor, most: int, dim: int = 0) -> Tensor:
    """A view of at most so many indices of a dim, at even distances."""
    stride = -(-values.shape[dim] // most) | 1
    return values[(slice(None),) * dim + (slice(None, None, stride),)]
