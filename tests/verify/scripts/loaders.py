"""Data as people load it, and scripts that give no verdict."""

import sys
import time

import parts
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

options, rank, world = parts.start(batch=4, workers=0, two=False)
mistake = options.mistake


class Padded(nn.Module):
    """Takes keywords and returns its loss, as a Hugging Face model does."""

    def __init__(self):
        super().__init__()
        self.inner = parts.Transformer()
        self.register_buffer(
            "table", torch.arange(parts.VOCAB) * (0.0 if mistake == "empty-buffer" and world > 1 else 0.1)
        )

    def forward(self, input_ids, attention_mask):
        logits = self.inner(input_ids) + self.table
        if mistake == "noise":
            logits = logits + torch.randn_like(logits)
        return {
            "loss": parts.summed_loss(logits, torch.where(attention_mask.bool(), input_ids // 2, -100)) / len(input_ids)
        }


def collate(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    return {"input_ids": ids, "attention_mask": ids.ne(1).long()}


if mistake == "unseeded":
    torch.seed()
rows = [torch.randint(2, parts.VOCAB, (int(length),)) for length in torch.randint(4, 20, (256,))]
sampler = None if mistake == "no-sampler" else DistributedSampler(rows)
if mistake == "two-alike":
    sampler.rank = min(sampler.rank, 1)
loader = DataLoader(rows, options.batch, sampler=sampler, collate_fn=collate, num_workers=options.workers)
if mistake == "dp-ignored":
    model = Padded()
    loader = DataLoader(rows, 8, collate_fn=collate) if rank == 0 else []
else:
    model = nn.parallel.DistributedDataParallel(Padded())
matrices = [p for name, p in model.named_parameters() if p.dim() == 2 and "blocks" in name and options.two]
optimizers = [torch.optim.AdamW([p for p in model.parameters() if all(p is not other for other in matrices)])]
optimizers += [torch.optim.Muon(matrices)] if matrices else []
if mistake == "needs-two" and world == 1:
    sys.exit("this script needs two ranks")

for _, inputs in zip(range(options.steps), loader, strict=False):
    model(**inputs)["loss"].backward()
    if mistake == "raises" and rank == 1:
        raise ValueError("the loss is haunted")
    if mistake == "sleeps" and rank == 1:
        time.sleep(1000)
    if mistake == "clips-by-hand":
        norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        for parameter in model.parameters():
            parameter.grad /= norm
    for optimizer in optimizers if mistake != "never-steps" else []:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
