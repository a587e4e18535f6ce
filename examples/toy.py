"""The model and the data that the examples share."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

VOCAB, WIDTH, IGNORED = 50, 32, -100


def make_model() -> nn.Module:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=64, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), layer, nn.Linear(WIDTH, VOCAB))


def batches(size: int = 8, steps: int = 100) -> Iterator[tuple[Tensor, Tensor]]:
    """Global batches, the same on every rank. Rows have unequal numbers of targets, as padded text has."""
    random = torch.Generator().manual_seed(1)
    for _ in range(steps):
        inputs = torch.randint(VOCAB, (size, 16), generator=random)
        lengths = torch.randint(4, 17, (size, 1), generator=random)
        yield inputs, torch.where(torch.arange(16) < lengths, (inputs + 1) % VOCAB, IGNORED)
