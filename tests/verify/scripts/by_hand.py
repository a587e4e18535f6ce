"""Reductions and clipping that the script writes out, around a layer of which each rank has its own."""

import parts
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce

options, rank, world = parts.start(clip=0.0)
mistake = options.mistake


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(6, 6)
        every = {name: nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for name in "ab"}
        self.experts = nn.ModuleDict(dict(list(every.items())[rank::world]))

    def forward(self, values):
        hidden = torch.cat(all_gather(self.shared(values)))
        return all_reduce(sum(expert(hidden) for expert in self.experts.values())).chunk(world)[rank]


model = Mixture()
shared, own = list(model.shared.parameters()), list(model.experts.parameters())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for values in torch.randn(9, 8, 6):
    optimizer.zero_grad()
    model(values.chunk(world)[rank]).square().mean().backward()
    for parameter in shared:
        dist.all_reduce(parameter.grad)
    for parameter in {"sums": [], "experts-unaveraged": shared}.get(mistake, shared + own):
        parameter.grad /= world
    if options.clip:
        squares = [sum(parameter.grad.square().sum() for parameter in some) for some in (shared, own)]
        dist.all_reduce(squares[1], dist.ReduceOp.MAX if mistake == "largest-norm" else dist.ReduceOp.SUM)
        for parameter in shared + own:
            parameter.grad.mul_((options.clip / sum(squares).sqrt()).clamp(max=1))
    optimizer.step()
