"""transformers' expert parallelism. The argument is the experts' implementation, such as grouped_mm or batched_mm."""

import os
import sys
import tempfile
from typing import Any

import torch
import transformers
from transformers.distributed.configuration_utils import DistributedConfig

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
config = transformers.OlmoeConfig.from_dict(sizes | {"num_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 2})
ranks = int(os.environ["WORLD_SIZE"])
settings: dict[str, Any] = {"tp_size": ranks, "enable_expert_parallel": True}
with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    layout = DistributedConfig(**settings) if ranks > 1 else None
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=layout, experts_implementation=sys.argv[1]
    ).train()
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for tokens in torch.randint(64, (10, 4, 8), generator=torch.Generator().manual_seed(1)).to(model.device):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
