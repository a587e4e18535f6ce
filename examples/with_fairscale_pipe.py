"""FairScale's Pipe with OSS: each process is a pipeline on two devices.

Try: isograd verify -n 2 examples/with_fairscale_pipe.py
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fairscale.nn import Pipe
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim.oss import OSS
from torch.nn.parallel import DistributedDataParallel
from toy import IGNORED, batches, make_model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--wrapper", choices=["ddp", "sharded"], default="ddp")
    parser.add_argument("--checkpoint", choices=["never", "except_last", "always"], default="never")
    parser.add_argument("--mistake", action="store_true", help="call the pipeline, and not its wrapper")
    options = parser.parse_args()

    dist.init_process_group("nccl")
    rank, world, first = dist.get_rank(), dist.get_world_size(), 2 * int(os.environ["LOCAL_RANK"])
    pipe = Pipe(make_model(), [2, 1], devices=[first, first + 1], chunks=2, checkpoint=options.checkpoint)
    optimizer = OSS(pipe.parameters(), optim=torch.optim.AdamW, lr=3e-3)
    if options.wrapper == "ddp":
        model = DistributedDataParallel(pipe)
    else:
        model = ShardedDataParallel(pipe, optimizer, reduce_buffer_size=0)
    for inputs, targets in batches():
        tokens = targets.ne(IGNORED).sum()
        logits = (pipe if options.mistake else model)(inputs[rank::world].to(pipe.devices[0]))
        targets = targets[rank::world].to(pipe.devices[-1])
        model.zero_grad()
        (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") * world / tokens).backward()
        optimizer.clip_grad_norm(0.5)
        optimizer.step()


if __name__ == "__main__":
    main()
