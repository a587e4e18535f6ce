"""What stands in for a gradient that is too large to write, as docs/trace.md defines it."""

from typing import NamedTuple

import torch
from torch import Tensor

SIZE = 64
SAMPLE_STRIDE = 256
_STREAMS = ("rows", "columns", "sample")
_GOLDEN = 0x9E3779B97F4A7C15


def _signed(number: int) -> int:
    """PyTorch has arithmetic only for signed 64-bit integers, whose sums and products have the same bits."""
    return (number + 2**63) % 2**64 - 2**63


def _mix(x: Tensor) -> Tensor:
    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))

    return folded(folded(folded(x, 30) * _signed(0xBF58476D1CE4E5B9), 27) * _signed(0x94D049BB133111EB), 31)


class Stream:
    """RandomStream of harness/support/hash.hpp."""

    def __init__(self, seed: int, name: str, device: torch.device) -> None:
        digest = 0xCBF29CE484222325
        for byte in name.encode():
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
        self._key = int(_mix(_mix(torch.tensor(_signed(seed), device="cpu")) ^ _signed(digest)))
        self._device = device

    def bits(self, begin: int, end: int) -> Tensor:
        return _mix(torch.arange(begin + 1, end + 1, device=self._device) * _signed(_GOLDEN) + self._key)

    def signs(self, begin: int, end: int, count: int = SIZE) -> Tensor:
        places = torch.arange(count, device=self._device)
        return 1 - 2 * ((self.bits(begin, end).unsqueeze(1) >> places) & 1).double()


def _sampled_positions(picks: Stream, begin: int, end: int, elements: int) -> Tensor:
    """One position in each stretch of SAMPLE_STRIDE elements that overlaps a range of the flattened matrix."""
    first, last = begin // SAMPLE_STRIDE, (end - 1) // SAMPLE_STRIDE
    bits = picks.bits(first, last + 1)
    within = bits & (SAMPLE_STRIDE - 1)
    if (length := elements - last * SAMPLE_STRIDE) < SAMPLE_STRIDE:
        within[-1] = int(bits[-1]) % 2**64 % length
    return torch.arange(first, last + 1, device=bits.device) * SAMPLE_STRIDE + within


class Sketch(NamedTuple):
    sketch: Tensor
    sample: Tensor
    squares: float
    norm: float


def sketch_of(values: Tensor, name: str, shape: tuple[int, ...], offset: tuple[int, ...], seed: int) -> Sketch:
    """Sketches the block of a matrix that starts at `offset`, on the values' device and some rows at a time."""
    rows, columns, picks = (Stream(seed, f"sketch/{kind}/{name}", values.device) for kind in _STREAMS)
    width, first_column = values.shape[1], offset[1]
    right = columns.signs(first_column, first_column + width)
    sketch, squares, samples = right.new_zeros(SIZE, SIZE), right.new_zeros(()), []
    rows_at_once = max(1, (1 << 18 if values.is_cpu else 1 << 24) // width)
    for index, block in enumerate(values.split(rows_at_once)):
        begin = offset[0] + index * rows_at_once
        end = begin + len(block)
        wide = block.double()
        sketch.addmm_(rows.signs(begin, end).T, wide @ right)
        squares += wide.square().sum()
        positions = _sampled_positions(picks, begin * shape[1], end * shape[1], shape[0] * shape[1])
        row, column = positions // shape[1] - begin, positions % shape[1] - first_column
        inside = (row >= 0) & (row < len(block)) & (column >= 0) & (column < width)
        samples.append(block[row[inside], column[inside]])
    norm = float(torch.linalg.vector_norm(values.float()))
    return Sketch(sketch.cpu(), torch.cat(samples).cpu(), float(squares), norm)
