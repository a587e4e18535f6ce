"""One conformance case as it is usually written: three DDP steps of a tiny transformer, under torchrun."""

import torch
import torch.distributed as dist
from torch import nn

VOCAB, HIDDEN, BATCH, LENGTH = 259, 64, 16, 32


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(HIDDEN, 8, 250, dropout=0, batch_first=True) for _ in range(4)]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Embedding(VOCAB, HIDDEN), *layers, nn.Linear(HIDDEN, VOCAB))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        rows = torch.randint(VOCAB, (BATCH, LENGTH + 1)).tensor_split(dist.get_world_size())[dist.get_rank()]
        loss = nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
