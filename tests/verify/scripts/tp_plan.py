"""A transformers model, split as from_pretrained(tp_plan="auto") does it. That call itself needs Accelerate."""

import parts
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.integrations.tensor_parallel import ALL_PARALLEL_STYLES, distribute_model

options, rank, world = parts.start()
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
mesh = init_device_mesh("cpu", (world,))
distribute_model(model, "auto", None, mesh, world)
for module in (module for module in model.modules() if hasattr(module, "_hf_tp_plan")):
    style = ALL_PARALLEL_STYLES[module._hf_tp_plan]
    style.empty_param, style.device_mesh, style.rank = module.weight, mesh, rank
    module.weight = torch.nn.Parameter(style.shard_tensor(module.weight.data, device="cpu").contiguous())
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    tokens = torch.randint(64, (4, 8))
    model(input_ids=tokens, labels=tokens).loss.backward()
    if options.mistake == "clips-shards":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
