"""Context parallelism by hand: each rank takes a piece of every row, and the layers see one another's pieces."""

import parts
import torch
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from torch import nn

options, rank, world = parts.start()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden * collectives.all_reduce(hidden.sum(1, keepdim=True)).tanh())


model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(options.steps):
    tokens = torch.randint(32, (4, 8), generator=torch.manual_seed(step)).chunk(world, 1)[rank]
    optimizer.zero_grad()
    F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 32).backward()
    optimizer.step()
