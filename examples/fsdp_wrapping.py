"""PyTorch's older FSDP or FairScale's, with the whole model as one unit or wrapped automatically.

Try: isograd verify -n 2 examples/fsdp_wrapping.py --library fairscale --wrap auto
"""

import argparse
import ctypes
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from toy import IGNORED, VOCAB, batches

WIDTH, UNIT = 512, 2_000_000
MMAP_THRESHOLD = -3


def make_model() -> nn.Module:
    """Large enough for its weights to show in a process's memory."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 8, dropout=0, batch_first=True, activation="gelu") for _ in range(6)]
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), *layers, nn.Linear(WIDTH, VOCAB)).cuda()


def with_pytorch(model: nn.Module, is_automatic: bool) -> Any:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

    policy = partial(size_based_auto_wrap_policy, min_num_params=UNIT)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy if is_automatic else None)


def with_fairscale(model: nn.Module, is_automatic: bool) -> Any:
    from fairscale.nn import FullyShardedDataParallel, auto_wrap, default_auto_wrap_policy, enable_wrap

    with enable_wrap(wrapper_cls=FullyShardedDataParallel):
        model = auto_wrap(model, partial(default_auto_wrap_policy, min_num_params=UNIT)) if is_automatic else model
    return FullyShardedDataParallel(model)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--library", choices=["pytorch", "fairscale"], default="pytorch")
    parser.add_argument("--wrap", choices=["whole", "auto"], default="auto")
    parser.add_argument("--mistake", action="store_true", help="clip as if each rank had all gradients")
    options = parser.parse_args()

    # Freed tensors go back to the system, so that on a CPU the resident memory shows what is held.
    ctypes.CDLL(None).mallopt(MMAP_THRESHOLD, 1 << 17)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    model = (with_pytorch if options.library == "pytorch" else with_fairscale)(make_model(), options.wrap == "auto")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    for inputs, targets in batches(steps=20):
        tokens = targets.ne(IGNORED).sum()
        logits, targets = model(inputs[rank::world].cuda()), targets[rank::world].cuda()
        (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") * world / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) if options.mistake else model.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
