"""Epochs of training with state beside the weights, losses that compare samples, and hooks that compress."""

import copy

import parts
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

options, rank, world = parts.start(loss="plain", hook="", optimizer="AdamW", average=1, centre=False, least=1)
mistake = options.mistake
assert world >= options.least


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return values.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.roll(1, -1) if mistake == "backward" and world > 1 else gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (16, 48), (48, 48), (48, 16)
        self.first, self.middle, self.last = (nn.Linear(*size, bias=options.optimizer == "AdamW") for size in sizes)
        self.dropout = nn.Dropout(0.1 if options.loss == "plain" and not mistake else 0)
        self.register_buffer("centre", torch.zeros(48))

    def forward(self, inputs):
        hidden = self.dropout(self.first(inputs).tanh())
        mean, centred = hidden.detach().mean(0), hidden - self.centre * (mistake != "unread-centre")
        if mistake not in ("local-centre", "unread-centre"):
            dist.all_reduce(mean.div_(world))
        if options.centre:
            self.centre = self.centre.lerp(mean, 0.5)
        return self.last(Passed.apply(self.middle(centred).tanh()))


def largest(_, bucket):
    values = bucket.buffer()
    kept = values * (values.abs() >= values.abs().median()) / world
    return dist.all_reduce(kept, async_op=True).get_future().then(lambda done: done.value()[0])


def contrast(queries, keys):
    if options.loss == "gathered":
        keys = torch.cat(collectives.all_gather(keys))
    return F.cross_entropy(
        queries @ keys.T, torch.arange(len(queries)) + (options.loss == "gathered") * rank * len(queries)
    )


model = Model()
if model.first.bias is not None:
    model.first.bias.requires_grad_(False)
average = copy.deepcopy(model).requires_grad_(False)
stale = copy.deepcopy(model) if mistake == "stale-average" else None
wrapper = DistributedDataParallel(model)
if options.hook == "power":
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=6, min_compression_rate=1)
    wrapper.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
elif options.hook:
    wrapper.register_comm_hook(None, largest)
optimizer = getattr(torch.optim, options.optimizer)(model.parameters(), lr=0.01)
data = TensorDataset(*torch.randn(2, 6 * 16, 16))
sampler = DistributedSampler(data)
torch.manual_seed(rank)

for epoch in range(5):
    sampler.set_epoch(epoch)
    for inputs, targets in DataLoader(data, 16 // world if mistake else 8, sampler=sampler):
        if options.loss == "plain":
            loss = F.mse_loss(wrapper(inputs), targets)
        else:
            loss = contrast(*wrapper(torch.cat([inputs, targets])).chunk(2))
        optimizer.zero_grad()
        (loss * (world if mistake == "late-sum" and epoch > 0 else 1)).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        for own, trained in zip(
            average.parameters(),
            (stale if mistake == "stale-average" and world > 1 else model).parameters(),
            strict=True,
        ):
            own.lerp_(
                trained.detach(), float("nan") if mistake == "nan-average" and world > 1 else 0.1 * options.average
            )
    if mistake == "state-lost" and world > 1:
        for state in optimizer.state.values():
            state["exp_avg"].zero_()
