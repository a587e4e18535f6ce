"""Training under PyTorch's own wrappers, in many shapes, and with the mistakes that they leave room for."""

import copy
import os
import signal
import time
from contextlib import nullcontext

import parts
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

options, rank, world = parts.start(
    model="transformer", wrap="ddp", tp=1, sp=False, accumulate=1, batch=16, frozen=False, autocast=False,
    mixed=False, fp64=False, compile="", dropout=0.0, tied=False, recompute=False, optimizer="adamw", evaluate=False,
    loaded=False,
)  # fmt: skip
mistake = options.mistake
tp = min(options.tp, world)
dp, dp_rank = world // tp, rank // tp
images = options.model in ("conv", "batchnorm")
activation = torch.relu if options.model == "relu" else torch.nn.functional.gelu
model = (
    parts.convolutional(options.model == "batchnorm")
    if images
    else parts.Transformer(options.dropout, options.tied, activation)
)
if options.loaded:
    model.bfloat16()
model.to(torch.float64 if options.fp64 else torch.float32)
if options.frozen:
    next(model.children()).requires_grad_(False)
blocks = list(model[:2]) if images else list(model.blocks.values())
mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))


def compressed(_, bucket):
    pending = dist.all_reduce((bucket.buffer() / world).bfloat16(), async_op=True).get_future()
    return pending.then(lambda done: done.value()[0].float())


if tp > 1:
    stream = Shard(1) if options.sp else Replicate()
    plan = {"embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream)}
    plan["head"] = ColwiseParallel(input_layouts=stream, output_layouts=Replicate())
    plan |= {f"blocks.*.{name}": ColwiseParallel(input_layouts=stream) for name in ("q", "k", "v", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel(output_layouts=stream) for name in ("out", "down")}
    if options.sp and mistake != "norm-grads-local":
        plan |= {f"blocks.*.{name}": SequenceParallel() for name in ("norm1", "norm2")}
    parallelize_module(model, mesh["tp"], plan)
    if options.tied and mistake != "tie-lost":
        model.head.weight = model.embed.weight
if options.recompute:
    model.blocks.update({name: checkpoint_wrapper(block) for name, block in model.blocks.items()})
if options.wrap in ("fsdp", "hsdp"):
    shards = mesh["dp"]
    if options.wrap == "hsdp" and world > 1:
        shards = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replicate", "shard"))
        shards = shards["shard"] if mistake == "replicas-unsynced" else shards
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if options.mixed else MixedPrecisionPolicy()
    for module in [*blocks, model]:
        fully_shard(module, mesh=shards, mp_policy=policy)
elif options.wrap in ("flat", "flat-views"):
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in blocks,
        mixed_precision=MixedPrecision(torch.bfloat16, torch.float32) if options.mixed else None,
        device_id=torch.device("cpu"),
        use_orig_params=options.wrap == "flat-views",
    )
elif options.wrap in ("ddp", "zero"):
    model = DistributedDataParallel(model, device_mesh=mesh["dp"] if tp > 1 else None)
    if mistake == "sum-not-mean":
        model.register_comm_hook(
            None,
            lambda _, bucket: (
                dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
            ),
        )
    if mistake == "compresses" and world > 1:
        model.register_comm_hook(None, compressed)
wrapper = model
if options.compile == "module":
    model = torch.compile(model, backend="aot_eager")
elif options.compile == "in-place":
    model.compile(backend="aot_eager")

trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
# A flat shard has one dim, whatever its parameter has.
by_dim = not options.wrap.startswith("flat") or mistake == "decay-by-dim"
groups = [
    {"params": [p for p in trained if p.dim() > 1 or not by_dim]},
    {"params": [p for p in trained if p.dim() == 1 and by_dim], "weight_decay": 0},
]
kind, settings = (torch.optim.SGD, {"momentum": 0.9}) if options.optimizer == "sgd" else (torch.optim.AdamW, {})
if options.optimizer == "muon":
    kind, groups = torch.optim.Muon, groups[:1]
settings |= {"lr": 3e-3 * (world if mistake == "lr-times-world" else 1), "weight_decay": 0.1}
optimizer = ZeroRedundancyOptimizer(groups, kind, **settings) if options.wrap == "zero" else kind(groups, **settings)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def run_pass(inputs, targets, tokens):
    with torch.autocast("cpu", torch.bfloat16, enabled=options.autocast):
        logits = (wrapper.module if mistake == "wrapper-bypassed" else model)(inputs)
    if mistake == "mean-of-means":
        tokens = targets.ne(-100).sum() * dp * options.accumulate
    (parts.summed_loss(logits, targets) * (1 if mistake == "averaged-twice" else dp) / tokens).backward()


if options.compile == "function":
    run_pass = torch.compile(run_pass, backend="aot_eager")
# Fewer ranks make more passes, for the same batch in each.
passes = options.accumulate * (2 // dp if mistake == "last-microbatch-only" else 1)

for step in range(options.steps):
    inputs, targets = parts.batch(step, options.batch, images, options.seed)
    inputs = inputs.double() if images and options.fp64 else inputs
    tokens = targets.ne(-100).sum()
    if options.evaluate:
        with torch.no_grad():
            model(inputs[: rank // tp + 1])
    inputs, targets = (whole.tensor_split(dp)[0 if mistake == "same-batch" else dp_rank] for whole in (inputs, targets))
    if mistake == "slow-rank" and rank == 1:
        time.sleep(0.3)
    if mistake == "rank-dies" and (rank, step) == (1, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    model.zero_grad()
    optimizer.zero_grad()
    for number, pair in enumerate(zip(inputs.tensor_split(passes), targets.tensor_split(passes), strict=True)):
        if mistake == "last-microbatch-only":
            optimizer.zero_grad()
        waits = (
            isinstance(wrapper, DistributedDataParallel) and number + 1 < passes and mistake != "sync-every-microbatch"
        )
        with wrapper.no_sync() if waits else nullcontext():
            run_pass(*pair, tokens)
    if mistake == "bit-flip" and (rank, step) == (1, 1):
        trained[1].grad.view(-1).view(torch.int32)[3] ^= 1 << 27
    if mistake == "skipped-collective" and (rank, step) != (1, 1):
        dist.barrier()
    if mistake == "zeroed-before-step":
        optimizer.zero_grad()
    if mistake == "clip-counts-replicas":
        squares = sum(parameter.grad.to_local().square().sum() for parameter in trained)
        dist.all_reduce(squares)
        torch.nn.utils.clip_grads_with_norm_(trained, 0.1, squares.sqrt())
    elif mistake == "norm-first":
        torch.nn.utils.clip_grads_with_norm_(trained, 0.1, torch.nn.utils.get_total_norm([p.grad for p in trained]))
    elif options.wrap.startswith("flat") and mistake != "clips-shards":
        model.clip_grad_norm_(0.1)
    elif options.tp == 1:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    scheduler.step()
    if mistake == "resume-loses-step" and world > 1:
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values():
            state["step"].zero_()
        optimizer.load_state_dict(saved)
