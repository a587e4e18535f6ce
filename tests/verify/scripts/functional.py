"""No module and no optimizer, so the script says everything itself."""

import isograd
import parts
import torch
import torch.distributed as dist

options, rank, world = parts.start()
table = torch.randn(parts.VOCAB, parts.VOCAB, requires_grad=True)
isograd.name(table, "table")
for step in range(options.steps):
    inputs, targets = (
        whole.chunk(world)[0 if options.mistake == "same-batch" else rank] for whole in parts.batch(step)
    )
    isograd.samples(inputs)
    table.grad = None
    parts.summed_loss(table[inputs], targets).backward()
    dist.all_reduce(table.grad)
    with isograd.step([table]), torch.no_grad():
        table -= 0.1 * table.grad
