"""A zero-bubble schedule over DDP stages never reduces some gradients. Run: torchrun --nproc-per-node 4 THIS_FILE"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
index = mesh.get_local_rank("pp")
linear = nn.Linear(4, 4)
model = nn.parallel.DistributedDataParallel(linear, process_group=mesh.get_group("dp"))
stage = pipelining.PipelineStage(model, index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
schedule = pipelining.ScheduleInterleavedZeroBubble([stage], 4, loss_fn=nn.functional.mse_loss)

data = torch.full((4, 4), 1.0 + mesh.get_local_rank("dp"))
with model.no_sync():
    schedule.step(*([data] if index == 0 else []), target=data if index == 1 else None)
assert linear.weight.grad is not None
copies = [torch.empty(4, 4), torch.empty(4, 4)]
dist.all_gather(copies, linear.weight.grad, mesh.get_group("dp"))
dist.barrier()
assert torch.equal(copies[0], copies[1]), f"the replicas of stage {index} have different gradients"
