"""A job with epochs, checkpoints and evaluations. Its mistake begins at the step `--since`."""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "verify/scripts"))
import parts

options, rank, world = parts.start(
    since=0, width=32, rows=512, bf16=False, save=0, checkpoint="", dies=0, harm="", harmed="", pause=0.0
)
step = 0


def makes(mistake):
    return options.mistake == mistake and step >= options.since


class Rows(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.01 * (makes("slow-loader") and rank == 1))
        return super().__getitem__(index)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        width, self.calls = options.width, 0
        self.stem, self.head = nn.Linear(16, width), nn.Linear(width, 4)
        self.block = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, width))

    def counted(self, hidden):
        self.calls += makes("stateful-recompute")
        return self.block(hidden * (1 + self.calls % 2))

    def forward(self, inputs):
        hidden = self.stem(inputs)
        return self.head(hidden + checkpoint(self.counted, hidden, use_reentrant=False))


def make_optimizer():
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def harm():
    """To isograd, which the job must not feel."""
    if options.harm == "kill-judge" and rank == 0:
        for line in Path("/proc").glob("[0-9]*/cmdline"):
            if line.exists() and f"--follow\0{options.harmed}".encode() in line.read_bytes():
                os.kill(int(line.parent.name), signal.SIGKILL)
    elif options.harm == "fill-disk" and rank == 0:
        os.system(f"cat /dev/zero >{options.harmed}/full 2>/dev/null")
    elif options.harm == "raise" and rank == 1:
        sys.modules["isograd.audit.gradients"].sums_of_part = None
    elif options.harm.startswith("lose") and rank == 1:
        outbox = sys.modules["isograd.audit.outbox"].Outbox
        add = outbox.add

        def lossy(self, kind, record):
            if kind != "check":
                return add(self, kind, record)
            self._number += 1
            if options.harm == "lose-a-check":
                outbox.add = add

        outbox.add = lossy


inputs = torch.randn(options.rows, 16)
data = Rows(inputs, (inputs[:, :4] + torch.randn(options.rows, 4)).argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
torch.manual_seed(rank * makes("own-init"))
model = Model()
wrapper = (
    model if options.mistake in ("own-init", "clips-before-reducing") else nn.parallel.DistributedDataParallel(model)
)
optimizer = make_optimizer()
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count / 1000))
if options.checkpoint and os.path.exists(options.checkpoint):
    saved = torch.load(options.checkpoint)
    weights = {name: values for name, values in saved["model"].items() if not (makes("loads-some") and "head" in name)}
    model.load_state_dict(weights, strict=False)
    if not makes("forgets-optimizer"):
        optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    step = saved["step"]
torch.manual_seed(1 + rank)
linear, kept = F.linear, []
if options.mistake == "wrong-product":
    F.linear = lambda *operands: linear(*operands) * (1.001 if makes("wrong-product") and rank == 1 else 1)
if options.mistake == "wrong-kernel":
    divide = torch.Tensor.addcdiv_
    torch.Tensor.addcdiv_ = lambda own, *more, value: divide(own, *more, value=value * (own.dtype == torch.float64))

while step < options.steps:
    sampler.set_epoch(0 if makes("no-set-epoch") else step // len(loader))
    passed = 0 if makes("loader-restarts") else step % len(loader)
    for number, (inputs, labels) in enumerate(loader):
        if number < passed or step == options.steps:
            continue
        optimizer = make_optimizer() if makes("new-optimizer") else optimizer
        if not makes("never-zeroes"):
            optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            loss = F.cross_entropy((model if makes("bypasses") else wrapper)(inputs), labels)
        (loss * (float("nan") if makes("nan") and rank == 1 else 1)).backward()
        if makes("zeroes-too-soon"):
            optimizer.zero_grad()
        if not makes("own-init"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in model.parameters() if wrapper is model else ():
            dist.all_reduce(parameter.grad.div_(world))
        if makes("own-rate") and rank == 1:
            optimizer.param_groups[0]["lr"] /= 2
        for _ in range(1 + makes("steps-twice")):
            optimizer.step()
        schedule.step()
        if makes("clamps-on-one-rank") and rank == 0:
            model.head.weight.data.clamp_(-0.1, 0.1)
        for state in optimizer.state.values() if makes("resets-state") else ():
            state["exp_avg"].zero_()
        if makes("leaks"):
            kept.append(torch.ones(1 << 18))
        if makes("hangs") and rank == 1:
            time.sleep(1000)
        step += 1
        time.sleep(options.pause)
        if step == 20:
            harm()
        if step == options.save:
            if rank == 0:
                state = {"optimizer": optimizer.state_dict(), "schedule": schedule.state_dict(), "step": step}
                torch.save(state | {"model": model.state_dict()}, options.checkpoint)
            dist.barrier()
        if step == options.dies and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
            os._exit(7)
    with torch.no_grad():
        model(next(iter(DataLoader(data, 8)))[0] + torch.randn(8, 16, generator=torch.Generator().manual_seed(0)))

if rank == 0:
    weights = b"".join(bytes(parameter.data.untyped_storage()) for parameter in model.parameters())
    print(hashlib.sha256(weights + bytes(torch.get_rng_state().untyped_storage())).hexdigest())
dist.destroy_process_group()
