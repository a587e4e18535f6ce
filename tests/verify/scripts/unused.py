"""One weight is never used, but a dirty reduction buffer gives it a gradient as small as the other's rounding."""

import parts
import torch
import torch.distributed as dist

options, rank, world = parts.start()
model = torch.nn.Embedding(parts.VOCAB, parts.VOCAB)
model.spare = torch.nn.Parameter(torch.ones(64))
optimizer = torch.optim.Adam(model.parameters())
for step in range(options.steps):
    inputs, targets = (whole.chunk(world)[rank] for whole in parts.batch(step))
    optimizer.zero_grad()
    parts.summed_loss(model(inputs), targets).backward()
    dist.all_reduce(model.weight.grad)
    model.spare.grad = torch.full_like(model.spare, 1e-8 * (world - 1))
    optimizer.step()
