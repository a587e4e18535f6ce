"""Hugging Face Accelerate. With the global batch size, one process keeps its own schedule, which is then judged too:

isograd verify -n 2 --baseline-args "--batch 8" examples/with_accelerate.py --batch 4
"""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from toy import IGNORED, batches, make_model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--mistake", action="store_true", help="let the schedule run once for each rank")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), step_scheduler_with_optimizer=options.mistake)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)
    loader = DataLoader(TensorDataset(*next(batches(size=256))), batch_size=options.batch)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for inputs, targets in loader:
        tokens = accelerator.reduce(targets.ne(IGNORED).sum(), "sum")
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        accelerator.backward(loss * accelerator.num_processes / tokens)
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
