"""Writes sound training scripts at random, and counts what `isograd verify` says of them."""

import argparse
import json
import random
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CHOICES: dict[str, list[Any]] = {
    "world": [2, 2, 2, 3, 4],
    "start": ["-n", "-n", "torchrun", "spawn"],
    "style": ["loop", "function", "closure"],
    "model": ["mlp", "conv", "recurrent", "transformer", "denoiser"],
    "loader": ["sampler", "global-batch", "dicts", "stream", "drawn", "sliced"],
    "workers": [0, 0, 1],
    "wrapper": ["ddp", "ddp", "zero", "by-hand", "fsdp2", "hsdp", "fsdp1", "fsdp1-views", "tp"],
    "precision": ["fp32", "fp32", "fp64", "bf16", "fp16"],
    "optimizer": ["AdamW(lr=1e-3)", "Adam(lr=1e-3, amsgrad=True)", "SGD(lr=0.05, momentum=0.9)", "RMSprop(lr=1e-3)"],
    "schedule": ["", "CosineAnnealingLR(optimizer, 50)", "LinearLR(optimizer, 0.1)"],
    "clip": ["", "norm", "norm", "value"],
    "accumulate": [1, 1, 2, 3],
    "dropout": [0, 0, 0.1],
    "activation": ["GELU", "ReLU", "SiLU", "Tanh"],
    "width": [24, 48, 96],
    "batch": [2, 4, 7],
    "recompute": [False, False, True],
    "frozen": [False, False, True],
    "evaluate": [False, False, True],
    "average": [False, False, True],
}
HEAD = """import contextlib, copy, os
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.drop = nn.LayerNorm({width}), nn.{activation}(), nn.Dropout({dropout})
        self.up, self.down = nn.Linear({width}, 2 * {width}), nn.Linear(2 * {width}, {width})

    def forward(self, x):
        return x + self.drop(self.down(self.act(self.up(self.norm(x)))))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = {stem}
        self.mixer = {mixer}
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear({width}, 10)

    def forward(self, x):
        x = {mixed}
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if {recompute} else block(x)
        return self.head(x)

def sample(index):
    generator = torch.Generator().manual_seed(index)
    return {sample}

def collate(samples):
    columns = zip(zip(*samples), (0, -100))
    x, y = (nn.utils.rnn.pad_sequence(c, True, pad) if c[0].dim() == 1 else torch.stack(c) for c, pad in columns)
    return {{"x": x, "y": y}} if {loader!r} == "dicts" else (x, y)

class Stream(IterableDataset):
    def __init__(self, start, stride):
        self.indices = range(start, 10000, stride)

    def __iter__(self):
        return map(sample, self.indices)
"""
LABEL = "torch.randint(10, (), generator=generator)"
TOKENS = "torch.randint(1, 10, (2, {length}), generator=generator).unbind()"
# The stem, the mixer, their use, and a sample.
MODELS = {
    "mlp": ("nn.Linear(12, {width})", "None", "self.stem(x)", f"torch.randn(12, generator=generator), {LABEL}"),
    "conv": (
        "nn.Conv2d(3, {width}, 3)",
        "nn.GroupNorm(4, {width})",
        "self.mixer(self.stem(x)).relu().mean((2, 3))",
        f"torch.randn(3, 8, 8, generator=generator), {LABEL}",
    ),
    "recurrent": (
        "nn.Embedding(10, 16)",
        "nn.GRU(16, {width}, batch_first=True)",
        "self.mixer(self.stem(x))[0]",
        TOKENS,
    ),
    "transformer": (
        "nn.Embedding(10, {width})",
        "nn.TransformerEncoderLayer({width}, 4, 32, {dropout}, batch_first=True)",
        "self.mixer(self.stem(x), torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1))",
        TOKENS,
    ),
    "denoiser": ("nn.Linear(10, {width})", "None", "self.stem(x)", f"torch.randn(10, generator=generator), {LABEL}"),
}
LOADER = "DataLoader({}, {}, collate_fn=collate, num_workers={{workers}}{})"
SAMPLER = ", sampler=DistributedSampler(data, dp, dp_rank), drop_last=True"
LOADERS = {
    "sampler": LOADER.format("data", "{batch}", SAMPLER),
    "dicts": LOADER.format("data", "{batch}", SAMPLER),
    "global-batch": LOADER.format("data", "12 // dp", SAMPLER),
    "stream": LOADER.format("Stream(dp_rank, dp)", "{batch}", ""),
    "drawn": "(collate([data[i] for i in torch.randint(len(data), ({batch},))]) for _ in range(99))",
    "sliced": "(collate(data[start : start + 12][dp_rank::dp]) for start in range(0, 588, 12))",
}
SHARDS = "for module in [*model.blocks, model]:\n    fsdp.fully_shard(module, mesh={})"
FLAT = (
    "model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([Block]), "
    "device_id=device, use_orig_params={})"
)
WRAPPERS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)",
    "zero": "model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)",
    "by-hand": "",
    "fsdp2": SHARDS.format("init_device_mesh(device.type, (world,))"),
    "hsdp": SHARDS.format('init_device_mesh(device.type, (-(-world // 2), min(world, 2)), mesh_dim_names=("a", "b"))'),
    "fsdp1": FLAT.format(False),
    "fsdp1-views": FLAT.format(True),
    "tp": "parallelize_module(model, init_device_mesh(device.type, (world,)), "
    '{"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()})',
}


def choose(seed: int, device: str) -> dict[str, Any]:
    """What PyTorch cannot run, or what would be a mistake, is replaced."""
    draw = random.Random(seed)
    c = {key: draw.choice(values) for key, values in CHOICES.items()}
    c["device"] = device
    c["tf32"] = device == "cuda" and draw.random() < 0.5
    is_flat, is_whole = c["wrapper"].startswith("fsdp1"), c["wrapper"] in ("ddp", "zero", "by-hand")
    c["world"] = 4 if c["wrapper"] == "hsdp" else c["world"]
    c["frozen"] &= c["wrapper"] != "fsdp1"
    c["average"] &= is_whole
    c["clip"] = "" if c["wrapper"] == "tp" or (c["clip"] == "value" and not (is_whole or is_flat)) else c["clip"]
    c["precision"] = "bf16" if c["precision"] == "fp16" and not is_whole else c["precision"]
    c["clip"] = "value" if is_flat and (c["clip"], c["precision"]) == ("norm", "fp64") else c["clip"]
    c["style"] = "function" if c["style"] == "closure" and c["precision"] == "fp16" else c["style"]
    # Rows that are drawn have one length, as nanoGPT's do.
    c["length"] = "9" if c["loader"] == "drawn" else "5 + index % 6"
    return c


def gradient_lines(c: dict[str, Any]) -> list[str]:
    dtype = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}.get(c["precision"])
    lines = ["optimizer.zero_grad()", f"group = [next(batches) for _ in range({c['accumulate']})]"]
    lines += ['group = [(batch["x"], batch["y"]) for batch in group]'] * (c["loader"] == "dicts")
    lines += ["group = [(x.to(device), y.to(device)) for x, y in group]"]
    is_ragged = c["model"] in ("recurrent", "transformer") and c["loader"] != "drawn"
    if is_ragged:
        lines += ["count = sum(y.ne(-100).sum() for _, y in group)", "if dp > 1:\n    dist.all_reduce(count)"]
    loss = "F.cross_entropy(model(x).flatten(0, -2).to(wide), y.flatten()"
    body = ["x = x.to(wide) if x.is_floating_point() else x"]
    if c["model"] == "denoiser":
        body += ["noise, share = torch.randn_like(x), torch.rand(len(x), 1, dtype=wide, device=device)"]
        loss = "F.mse_loss(model(x.lerp(noise, share)).to(wide), noise"
    loss += ', reduction="sum") * dp / count' if is_ragged else ") / len(group)"
    body += [f"with torch.autocast(device.type, {dtype}):\n    loss = {loss}" if dtype else f"loss = {loss}"]
    body += ["scaler.scale(loss).backward()" if c["precision"] == "fp16" else "loss.backward()"]
    syncs = "model.no_sync() if number + 1 < len(group) else " * (c["wrapper"] in ("ddp", "zero"))
    lines += ["for number, (x, y) in enumerate(group):", f"    with {syncs}contextlib.nullcontext():"]
    lines += [textwrap.indent("\n".join(body), " " * 8)]
    lines += ["for p in trained:\n    dist.all_reduce(p.grad.div_(world))"] * (c["wrapper"] == "by-hand")
    lines += ["scaler.unscale_(optimizer)"] * (c["precision"] == "fp16")
    by_norm = "model.clip_grad_norm_(0.5)" if "fsdp1" in c["wrapper"] else "nn.utils.clip_grad_norm_(trained, 0.5)"
    return [*lines, {"": "", "norm": by_norm, "value": "nn.utils.clip_grad_value_(trained, 0.02)"}[c["clip"]]]


def training_lines(c: dict[str, Any], seed: int) -> list[str]:
    kind, _, settings = c["optimizer"].partition("(")
    on_gpus = c["device"] == "cuda"
    lines = [f"dist.init_process_group({'nccl' if on_gpus else 'gloo'!r})"]
    lines += ["rank, world = dist.get_rank(), dist.get_world_size()"]
    lines += [
        'torch.cuda.set_device(device := torch.device("cuda", rank))' if on_gpus else 'device = torch.device("cpu")'
    ]
    lines += ['torch.set_float32_matmul_precision("high")'] * c["tf32"]
    lines += ["dp, dp_rank = (1, 0)" if c["wrapper"] == "tp" else "dp, dp_rank = world, rank"]
    lines += [f"torch.manual_seed({seed})", f"wide = torch.float{64 if c['precision'] == 'fp64' else 32}"]
    lines += ["model = bare = Model().to(device, wide)", *["model.stem.requires_grad_(False)"] * c["frozen"]]
    lines += [*["average = copy.deepcopy(model)"] * c["average"], WRAPPERS[c["wrapper"]]]
    lines += ["trained = [p for p in model.parameters() if p.requires_grad]"]
    made = (
        f"ZeroRedundancyOptimizer(trained, torch.optim.{kind}"
        if c["wrapper"] == "zero"
        else f"torch.optim.{kind}(trained"
    )
    lines += [
        f"optimizer = {made}, {settings}",
        *[f"schedule = torch.optim.lr_scheduler.{c['schedule']}"] * bool(c["schedule"]),
    ]
    lines += ["scaler = torch.amp.GradScaler(device.type)"] * (c["precision"] == "fp16")
    lines += [
        f"data = [sample({seed} * 1000 + index) for index in range(1200)]",
        f"torch.manual_seed({seed} + 1 + dp_rank)",
    ]
    lines += [f"batches = iter({LOADERS[c['loader']].format(**c)})"]
    step = gradient_lines(c)
    if c["style"] != "loop":
        lines += ["def gradients():", textwrap.indent("\n".join([*step, "return loss"]), "    ")]
        step = ["gradients()"] * (c["style"] == "function")
    update = "optimizer.step(gradients)" if c["style"] == "closure" else "optimizer.step()"
    step += ["scaler.step(optimizer)\nscaler.update()" if c["precision"] == "fp16" else update]
    step += ["schedule.step()"] * bool(c["schedule"])
    follow = "for own, new in zip(average.parameters(), bare.parameters()):\n    own.data.lerp_(new.data, 0.01)"
    evaluate = "model.eval()\nwith torch.no_grad():\n    x = data[step][0][None].to(device)\n"
    evaluate += "    model(x.to(wide) if x.is_floating_point() else x)\nmodel.train()"
    step += [follow] * c["average"] + [evaluate] * c["evaluate"]
    return [*lines, "for step in range(12):", textwrap.indent("\n".join(step), "    "), "dist.destroy_process_group()"]


def write_script(path: Path, c: dict[str, Any], seed: int) -> list[str]:
    """Returns the arguments of `verify`."""
    parts = (part.format(**c) for part in MODELS[c["model"]])
    head = HEAD.format(**c, **dict(zip(("stem", "mixer", "mixed", "sample"), parts, strict=True)))
    body, port = "\n".join(training_lines(c, seed)), 29500
    if c["start"] == "spawn":
        body = body.replace(")", f', "tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)', 1)
        body = "def train(rank, world_size):\n" + textwrap.indent(body, "    ") + "\n"
        body += f'if __name__ == "__main__":\n    torch.multiprocessing.spawn(train, ({c["world"]},), {c["world"]})'
    path.write_text(f"# {c}\n{head}\n{body}\n")
    torchrun = ["-m", "torch.distributed.run", f"--master-port={port}", f"--nproc-per-node={c['world']}"]
    if c["start"] == "-n":
        return ["-n", str(c["world"]), str(path)]
    return ["--", "env", "OMP_NUM_THREADS=1", sys.executable, *torchrun * (c["start"] == "torchrun"), str(path)]


def judge(folder: Path, seed: int, device: str) -> str:
    (out := folder / str(seed)).mkdir(parents=True, exist_ok=True)
    arguments = write_script(out / "train.py", choose(seed, device), seed)
    arguments = ["--share-devices"] * (device == "cuda") + arguments
    # Launchers listen on every interface, so each run gets a network of its own.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && GLOO_SOCKET_IFNAME=lo "$@"', "sh"]
    subprocess.run([*alone, "isograd", "verify", "--overwrite", "--out", out, *arguments], capture_output=True)
    [case] = json.loads((out / "report.json").read_text())["cases"]
    if case["status"] != "pass":
        print(f"{seed}: {case['status']}, {case['findings'][0]['code']}: {case['findings'][0]['message']}", flush=True)
    return {"pass": "passed", "fail": "false alarms"}.get(case["status"], "no verdict")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the scripts and their reports")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="ranks share the GPUs that there are")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        seeds = range(options.first, options.first + options.count)
        counts = Counter(pool.map(lambda seed: judge(options.folder.resolve(), seed, options.device), seeds))
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "false alarms", "no verdict")))
    return int(counts["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())
