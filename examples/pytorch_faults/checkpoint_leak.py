"""Checkpointing leaks the result of a collective that recomputation issues and never uses.

Run: torchrun --nproc-per-node 2 THIS_FILE
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo")
linear = nn.Linear(8, 8)
parallelize_module(linear, init_device_mesh("cpu", (2,)), RowwiseParallel(use_local_output=False))


def block(x: Tensor) -> Tensor:
    # Recomputation stops once it has what the product saves, before the product waits for the all-reduce.
    return torch.mul(linear(x), linear.bias.detach())


for _ in range(5):
    checkpoint(block, torch.ones(2, 4), use_reentrant=False).sum().backward()
held = torch._C._distributed_c10d._get_work_registry_size()
assert held == 0, f"the results of {held} collectives are held for good"
