"""ShardedDataParallel reduces a gradient at its first arrival, but Pipe's checkpointing brings it in several parts.

Run: torchrun --nproc-per-node 2 THIS_FILE
"""

import torch
import torch.distributed as dist
from fairscale.nn import Pipe
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim.oss import OSS
from torch import nn

dist.init_process_group("gloo")
module = nn.Sequential(first := nn.Linear(4, 4), nn.Linear(4, 4))
# With checkpoint="never", the assertion holds.
pipe = Pipe(module, [1, 1], devices=["cpu", "cpu"], chunks=2)
optimizer = OSS(pipe.parameters(), optim=torch.optim.SGD, lr=0.1)
model = ShardedDataParallel(pipe, optimizer, reduce_buffer_size=0)
data = torch.arange(16.0).view(2, 2, 4)

right = torch.autograd.grad(module(data).mean(), first.weight)[0]
model(data[dist.get_rank()]).mean().backward()
if any(parameter is first.weight for parameter in optimizer.optim.param_groups[0]["params"]):
    assert first.weight.grad is not None
    assert torch.allclose(first.weight.grad, right), "some micro-batches were not reduced"
