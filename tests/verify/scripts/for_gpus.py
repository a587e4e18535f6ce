"""Names CUDA and NCCL outright, starts its own processes unless a launcher has, and resumes from its checkpoint."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank, world_size, meeting):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=meeting, rank=rank, world_size=world_size)
    data = TensorDataset(torch.randn(64, 4), torch.randn(64, 2))
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).to(rank), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    assert Path("out/notes.txt").read_text() == "mine"
    assert not Path("out/new.pt").exists()
    for step, (inputs, targets) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data))):
        loss = (model(inputs.cuda()) - targets.to("cuda") + torch.zeros(2, device=f"cuda:{rank}")).square().mean()
        (loss / (world_size if "--mistake" in sys.argv else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            Path("logs/version").mkdir(parents=True, exist_ok=True)
            Path("out/notes.txt").write_text("theirs")
            Path("out/old.txt").unlink(missing_ok=True)
            torch.save(model.state_dict(), "out/draft.pt")
            os.replace("out/draft.pt", "out/ckpt.pt")
            torch.save(model.state_dict(), "out/new.pt")
        if "--raises" in sys.argv and step == 1:
            raise ValueError("the loss is haunted")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if "TORCHELASTIC_RUN_ID" in os.environ and "--spawn" not in sys.argv:
            train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None)
        else:
            os.environ["WORLD_SIZE"] = "2"
            mp.spawn(train, (2, f"file://{folder}/store"), nprocs=2)
