"""A sound DDP script for `isograd selftest` to verify. Its argument is cpu or cuda."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def main(kind: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, gpus = torch.device("cpu"), 0
    if kind == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus >= ranks else "gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(3):
        inputs, targets = (whole.chunk(ranks)[rank].to(device) for whole in (torch.randn(16, 32), torch.randn(16, 8)))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
