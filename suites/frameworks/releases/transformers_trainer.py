"""transformers' Trainer with its defaults, on rows that have unequal numbers of targets."""

import tempfile

import torch
import transformers

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig.from_dict(sizes))  # type: ignore[no-untyped-call]
tokens, lengths = torch.randint(64, (256, 16)), torch.randint(3, 17, (256, 1))
labels = torch.where(torch.arange(16) < lengths, tokens, -100)
rows = [{"input_ids": row, "labels": targets} for row, targets in zip(tokens, labels, strict=True)]
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, report_to=[], save_strategy="no", use_cpu=not torch.cuda.is_available()
    )
    transformers.Trainer(model, settings, train_dataset=rows).train()
