"""ZeRO by hand: each rank's optimizer has a part of one flat buffer, as a view of it or as a copy."""

import isograd
import parts
import torch
import torch.distributed as dist

options, rank, world = parts.start(copied=False, undeclared=False)
mistake = options.mistake
model = parts.Transformer()
ordered = sorted(model.parameters(), key=lambda parameter: -parameter.dim())
total, matrices = (sum(p.numel() for p in ordered if p.dim() >= dims) for dims in (1, 2))
size = -(-total // world) + 5
flat = torch.zeros(size * world)
flat[:total] = torch.nn.utils.parameters_to_vector(ordered).detach()
torch.nn.utils.vector_to_parameters(flat, ordered)

begin, end = rank * size, (rank + 1) * size
cut = end if mistake == "decay-flattened" and world > 1 else min(max(matrices, begin), end)
spans = [(start, stop, decay) for start, stop, decay in [(begin, cut, 0.1), (cut, end, 0.0)] if start < stop]
shards = [
    torch.nn.Parameter(flat[start:stop].clone() if options.copied else flat[start:stop]) for start, stop, _ in spans
]
if options.copied and not options.undeclared:
    for shard, (start, _, _) in zip(shards, spans, strict=True):
        isograd.flat(shard, ordered, start)
optimizer = torch.optim.AdamW(
    [{"params": [shard], "weight_decay": span[2]} for shard, span in zip(shards, spans, strict=True)], 3e-3
)

for step in range(options.steps):
    inputs, targets = parts.batch(step)
    tokens = targets.ne(-100).sum()
    own = torch.zeros(size)
    for rows in torch.arange(16).tensor_split(world)[rank].chunk(2):
        model.zero_grad()
        (parts.summed_loss(model(inputs[rows]), targets[rows]) / tokens).backward()
        whole = torch.zeros(size * world)
        whole[:total] = torch.cat([parameter.grad.flatten() for parameter in ordered])
        if mistake != "never-reduced":
            dist.all_reduce(whole)
        start = rank * (size - 5) if mistake == "shard-padding" else begin
        own = whole[start : start + size] + (0 if mistake == "last-microbatch-only" and world > 1 else own)
    for shard, (start, stop, _) in zip(shards, spans, strict=True):
        shard.grad = own[start - begin : stop - begin]
    stale = flat[begin:end].clone()
    optimizer.step()
    fresh = torch.cat([shard.detach() for shard in shards])
    dist.all_gather(list(flat.chunk(world)), stale if mistake == "stale-gather" else fresh)
    flat[begin:end] = fresh
