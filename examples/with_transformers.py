"""Tensor parallelism by transformers' `tp_plan`. With --mistake, each rank clips by its own shards' norm."""

import sys
import tempfile

import torch
import transformers

torch.manual_seed(0)
config = transformers.LlamaConfig.from_dict(
    {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
)
with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto").train()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    tokens = torch.randint(64, (4, 8))
    model(input_ids=tokens, labels=tokens).loss.backward()
    if "--mistake" in sys.argv:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
