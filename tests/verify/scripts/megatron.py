"""Tensor parallelism by hand, with a hand-written update."""

import isograd
import parts
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

options, rank, world = parts.start(undeclared=False, rounds=False)


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, gradient):
        gradient = gradient.clone()
        if options.mistake != "no-sum-in-backward":
            dist.all_reduce(gradient)
        return gradient


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


class SplitMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(51, parts.WIDTH).div(6).tensor_split(world, 0)[rank].clone())
        self.down = nn.Parameter(torch.randn(parts.WIDTH, 51).div(7).tensor_split(world, 1)[rank].clone())
        self.bias = nn.Parameter(torch.randn(parts.WIDTH) / 10)
        if not options.undeclared:
            isograd.split(self.up, 0)
            isograd.split(self.down, 1)

    def forward(self, x):
        partial = F.linear(F.gelu(F.linear(Enter.apply(x), self.up)), self.down)
        return (
            Leave.apply(partial + self.bias) if options.mistake == "bias-per-rank" else Leave.apply(partial) + self.bias
        )


model = nn.Sequential(nn.Embedding(parts.VOCAB, parts.WIDTH), SplitMlp(), nn.Linear(parts.WIDTH, parts.VOCAB))
if options.rounds:
    # No gradient depends on it, so only its own copies can show that it is wrong.
    model.offset = nn.Parameter(torch.ones(8))
for step in range(options.steps):
    inputs, targets = parts.batch(step)
    model.zero_grad()
    parts.summed_loss(model(inputs), targets).backward()
    if options.rounds:
        (model.offset.sum() * (1 + rank * 2**-23)).backward()
    with isograd.step(model.parameters()), torch.no_grad():
        for parameter in model.parameters():
            parameter -= 1e-3 * parameter.grad
        if options.mistake == "decays-on-one-rank" and rank == 1 and step > 0:
            model.offset *= 0.99
