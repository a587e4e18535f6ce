"""After optimizer.zero_grad(), ShardedDataParallel reduces buckets that no longer hold the gradients.

Run: torchrun --nproc-per-node 2 THIS_FILE
"""

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim.oss import OSS
from torch import nn

dist.init_process_group("gloo")
module = nn.Sequential(first := nn.Linear(4, 4), nn.Linear(4, 4))
optimizer = OSS(module.parameters(), optim=torch.optim.SGD, lr=0.1)
model = ShardedDataParallel(module, optimizer)
data = torch.arange(8.0).view(2, 4)

for step in range(2):
    right = torch.autograd.grad(module(data).mean(), first.weight)[0]
    outputs = model(data[dist.get_rank()])
    # This sets each gradient to None, where model.zero_grad() keeps it as a view of its bucket.
    optimizer.zero_grad()
    outputs.mean().backward()
    if any(parameter is first.weight for parameter in optimizer.optim.param_groups[0]["params"]):
        assert first.weight.grad is not None
        assert torch.allclose(first.weight.grad, right), f"the gradient of step {step} was not reduced"
    optimizer.step()
