"""Two stages with a tied embedding: cut by hand and told to the API, or under torch.distributed.pipelining."""

import isograd
import parts
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

options, rank, world = parts.start(tied=False, library=False, unnamed=False)
mistake, MICROBATCHES = options.mistake, 4
model = parts.Transformer(tied=options.tied)
first, last = rank == 0, rank == world - 1
shared = model.embed.weight
if options.library and world > 1:
    del model.blocks[str(1 - rank)]
    setattr(model, "head" if first else "embed", None)
elif world > 1:
    paths = ["embed", "blocks.0"] if first else ["blocks.1", "head"]
    model = nn.Sequential(*map(model.get_submodule, paths))
    for module, path in zip(model, [] if options.unnamed else paths, strict=False):
        isograd.name(module, path)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
if options.library:
    stage = pipelining.PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=parts.summed_loss)


def run_pass(inputs, targets):
    x = inputs
    if not first:
        x = torch.empty(*inputs.shape, parts.WIDTH)
        if mistake == "send-before-receive":
            dist.send(x, 0)
        dist.recv(x, 0)
        x.requires_grad_()
    output = model(x)
    if last:
        (parts.summed_loss(output, targets) / MICROBATCHES).backward()
    else:
        dist.send(output.detach(), 1)
        gradient = torch.empty_like(output)
        dist.recv(gradient, 1)
        output.backward(gradient / (MICROBATCHES if mistake == "scaled-per-stage" else 1))
    if not first:
        dist.send(x.grad, 0)


for step in range(options.steps):
    inputs, targets = parts.batch(step)
    optimizer.zero_grad()
    if options.library:
        for given, wanted in [(inputs, targets), *[parts.batch(step + 100)] * (mistake == "rescales")]:
            schedule.step(*[given][:first], **({"target": wanted} if last else {}))
    else:
        for pair in zip(inputs.chunk(MICROBATCHES), targets.chunk(MICROBATCHES), strict=True):
            run_pass(*pair)
    if options.tied and mistake != "tied-unsynced":
        dist.all_reduce(shared.grad)
    if mistake == "clip-per-stage":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    else:
        squares = sum(p.grad.square().sum() for p in model.parameters() if first or p is not shared)
        dist.all_reduce(squares)
        isograd.gradients()
        for parameter in model.parameters():
            parameter.grad *= min(1, 0.1 / squares.sqrt())
    optimizer.step()
