"""The recorder's fp64 arithmetic. It is done on the host, a block at a time, since a script may fill its GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK = 1 << 22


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


def row_norms(rows: Tensor) -> list[float]:
    if rows.numel() <= BLOCK:
        return list(torch.linalg.vector_norm(rows.cpu().double(), dim=1).tolist())
    return [square_sum(row) ** 0.5 for row in rows]


def nudge(values: Tensor, share: float, seed: int) -> None:
    """Moves each element by that share of itself, with a random sign."""
    random = torch.Generator("cpu").manual_seed(seed)
    for block in _blocks(values):
        signs = torch.randint(2, block.shape, generator=random, device="cpu").double() * 2 - 1
        block.copy_((block.cpu().double() * (1 + share * signs)).to(values.dtype))
