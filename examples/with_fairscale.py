"""FairScale's sharded optimizer. Try: isograd verify -n 2 examples/with_fairscale.py"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim.oss import OSS
from toy import IGNORED, batches, make_model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--mistake", action="store_true", help="clip as if each rank had all gradients")
    parser.add_argument("--buckets", action="store_true", help="reduce in buckets, as FairScale does by default")
    parser.add_argument("--zeroed-by", choices=["model", "optimizer"], default="model")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    module = make_model()
    optimizer = OSS(module.parameters(), optim=torch.optim.AdamW, lr=3e-3)
    model = ShardedDataParallel(module, optimizer, reduce_buffer_size=2**23 if options.buckets else 0)
    for inputs, targets in batches():
        tokens = targets.ne(IGNORED).sum()
        inputs, targets = inputs[rank::world], targets[rank::world]
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum") * world / tokens
        (model if options.zeroed_by == "model" else optimizer).zero_grad()
        loss.backward()
        if options.mistake:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        else:
            optimizer.clip_grad_norm(0.5)
        optimizer.step()


if __name__ == "__main__":
    main()
