"""Training in fp16 under a GradScaler, whose first steps overflow."""

import parts
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

options, rank, world = parts.start(
    wrap="ddp", scale=2.0**22, fused=False, unclipped=False, two=False, fp32=False, lumpy=False
)
mistake = options.mistake
model = parts.Transformer()
model = fully_shard(model) if options.wrap == "fsdp" else DistributedDataParallel(model)
groups = [[p for p in model.parameters() if (p.dim() > 1) == matrices] for matrices in (True, False)]
optimizers = [
    torch.optim.AdamW(parameters, lr=3e-3, fused=options.fused or None)
    for parameters in (groups if options.two else [groups[0] + groups[1]])
]
schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]
scaler = torch.amp.GradScaler("cpu", init_scale=options.scale)
taken, due = 0, True

for iteration in range(options.steps):
    inputs, targets = parts.batch(iteration)
    tokens = targets.ne(-100).sum()
    inputs, targets = (whole.tensor_split(world)[rank] for whole in (inputs, targets))
    model.zero_grad()
    with torch.autocast("cpu", torch.float16, enabled=not options.fp32):
        logits = model(inputs)
    loss = parts.summed_loss(logits, targets) * world / tokens
    if mistake == "averaged-twice":
        loss = loss / world**3
    if mistake == "nan-loss" or (mistake == "nan-on-a-rank" and (rank, taken) == (1, 1) and due):
        loss = loss * float("nan")
    scaler.scale(loss).backward()
    # With --lumpy the ranks overflow once more, in the second optimizer if there is one, and one process does not.
    if taken == 1 and due and ((options.lumpy and world > 1) or (mistake == "local-overflow" and rank == 1)):
        groups[1][0].grad.mul_(float("inf"))
    due = taken < 1
    for optimizer, parameters in zip(optimizers, groups if options.two else [model.parameters()], strict=True):
        if not options.unclipped:
            if mistake != "clips-scaled":
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        scaler.step(optimizer)
    scale = scaler.get_scale()
    scaler.update()
    if scaler.get_scale() >= scale:
        taken += 1
        for scheduler in schedulers:
            scheduler.step()
