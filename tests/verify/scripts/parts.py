"""Models and data for the scripts beside this file."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, LENGTH = 40, 32, 12


class Block(nn.Module):
    def __init__(self, dropout, activation):
        super().__init__()
        self.dropout, self.activation = dropout, activation
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm1(x)
        heads = (linear(normed).unflatten(-1, (-1, 8)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=self.dropout)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + F.dropout(self.down(self.activation(self.up(self.norm2(x)))), self.dropout)


class Transformer(nn.Module):
    def __init__(self, dropout=0.0, tied=False, activation=F.gelu):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.blocks = nn.ModuleDict({str(i): Block(dropout, activation) for i in range(2)})
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def convolutional(batchnorm=False):
    def stage(inputs, outputs):
        norm = nn.BatchNorm2d(outputs) if batchnorm else nn.GroupNorm(2, outputs)
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2))

    return nn.Sequential(stage(3, 8), stage(8, 16), nn.Flatten(), nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, VOCAB))


def batch(step, size=16, images=False, seed=0):
    random = torch.Generator().manual_seed(1000 * seed + step)
    if images:
        return torch.randn(size, 3, 16, 16, generator=random), torch.randint(VOCAB, (size,), generator=random)
    inputs = torch.randint(VOCAB, (size, LENGTH), generator=random)
    lengths = torch.randint(3, LENGTH + 1, (size, 1), generator=random)
    return inputs, torch.where(torch.arange(LENGTH) < lengths, (inputs + 1) % VOCAB, -100)


def summed_loss(logits, targets):
    return F.cross_entropy(
        logits.reshape(-1, VOCAB).to(torch.promote_types(logits.dtype, torch.float32)),
        targets.flatten(),
        reduction="sum",
    )


def start(**defaults):
    """Each keyword is an option of the script."""
    parser = argparse.ArgumentParser()
    for name, default in ({"mistake": "", "seed": 0, "steps": 1000} | defaults).items():
        kind = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
        parser.add_argument(f"--{name}", **kind)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(options.seed)
    return options, dist.get_rank(), dist.get_world_size()
