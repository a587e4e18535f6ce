"""Two models with an optimizer each that take turns, and a parameter outside both."""

import parts
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

options, rank, world = parts.start()
maker, critic = (nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, outputs)) for outputs in (8, 1))
shift = nn.Parameter(torch.ones(8))
maker = DistributedDataParallel(maker)
critic = critic if options.mistake == "critic-unwrapped" else DistributedDataParallel(critic)
optimizers = torch.optim.Adam([*maker.parameters(), shift]), torch.optim.RMSprop(critic.parameters())
for _ in range(options.steps):
    noise, real = (torch.randn(12, 8).chunk(world)[rank] for _ in range(2))
    optimizers[1].zero_grad()
    with torch.no_grad():
        fake = maker(noise) + shift
    scores = critic(torch.cat([real, fake])).chunk(2)
    (F.softplus(-scores[0]) + F.softplus(scores[1])).mean().backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    F.softplus(-critic(maker(noise) + shift)).mean().backward()
    torch.distributed.all_reduce(shift.grad)
    shift.grad /= world
    optimizers[0].step()
