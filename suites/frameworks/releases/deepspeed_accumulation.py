"""DeepSpeed accumulates two micro-batches for each step."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--bf16", action="store_true", help="with gradients that are summed in fp32")
parser.add_argument("--counted-by", choices=["engine", "script", "script-and-boundary"], default="engine")
options = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 50))
passes, by_engine = 4 // dist.get_world_size(), options.counted_by == "engine"
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": passes if by_engine else 1,
    "zero_optimization": {"stage": options.stage},
    "bf16": {"enabled": options.bf16, "immediate_grad_update": False},
    "data_types": {"grad_accum_dtype": "fp32"},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for batch in torch.randint(50, (40, 4, 4, 8)):
    for index, tokens in enumerate(batch[dist.get_rank() :: dist.get_world_size()].to(engine.device), 1):
        if options.counted_by == "script-and-boundary":
            engine.set_gradient_accumulation_boundary(index == passes)
        loss = F.cross_entropy(engine(tokens).flatten(0, 1).float(), (tokens.flatten() + 1) % 50)
        engine.backward(loss if by_engine else loss / passes)
        if by_engine or index == passes:
            engine.step()
