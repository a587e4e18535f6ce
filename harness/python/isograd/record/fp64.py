"""The recorder's fp64 arithmetic. It is done on the host, a block at a time, since a script may fill its GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK = 1 << 18


def _blocks(values: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor. Flattening one that is not contiguous would copy it."""
    if values.numel() <= BLOCK:
        yield values
    elif len(values) == 1:
        yield from _blocks(values[0])
    else:
        for part in values.split(max(1, BLOCK // values[0].numel())):
            yield from _blocks(part)


def square_sum(values: Tensor) -> float:
    return sum(float(torch.linalg.vector_norm(block.cpu().double())) ** 2 for block in _blocks(values))


def paired_blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Copies in fp64 of the blocks of two flat tensors."""
    for pair in zip(a.split(BLOCK), b.split(BLOCK), strict=True):
        yield pair[0].to("cpu", torch.float64, copy=True), pair[1].to("cpu", torch.float64, copy=True)


def row_norms(rows: Tensor) -> list[float]:
    if rows.numel() <= BLOCK:
        return list(torch.linalg.vector_norm(rows.cpu().double(), dim=1).tolist())
    return [square_sum(row) ** 0.5 for row in rows]


def nudge(values: Tensor, share: float, seed: int, rarely: float = 1) -> None:
    """Moves each element by that share of itself, with a random sign. Or only that part of them."""
    random = torch.Generator("cpu").manual_seed(seed)
    wide = torch.promote_types(values.dtype, torch.float32)
    for block in _blocks(values):
        # The factors are exact in fp32, so the product is rounded once.
        factors = (
            torch.randint(2, block.shape, generator=random, dtype=wide, device="cpu").mul_(2 * share).add_(1 - share)
        )
        if rarely < 1:
            factors[torch.rand(block.shape, generator=random, device="cpu") >= rarely] = 1
        block.copy_(factors.mul_(block.cpu()).to(values.dtype))


def fits(values: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(block, block.to(dtype).to(values.dtype)) for block in _blocks(values))
