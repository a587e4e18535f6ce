"""Data and noise as people make them: a batch size for each rank, and no care for one process."""

import parts
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

options, rank, world = parts.start(
    data="ragged", workers=0, dropout=0.0, recompute=False, accumulate=1, same_seed=False
)
mistake = options.mistake


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Linear(9, 32), nn.Linear(32, 8)
        self.block = nn.Sequential(nn.Tanh(), nn.Dropout(options.dropout), nn.Linear(32, 32))

    def forward(self, values, times):
        hidden = self.enter(torch.cat([values, times], 1))
        if options.recompute:
            return self.leave(
                checkpoint(self.block, hidden, use_reentrant=False, preserve_rng_state=mistake != "redraws")
            )
        return self.leave(self.block(hidden))


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield {"clean": torch.randn(8), "name": "a sample"}


def masked(rows):
    """Pads, and hides tokens at random."""
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    return torch.where((torch.rand(ids.shape) < 0.3) & ids.ne(1), 0, ids), ids.masked_fill(ids.eq(1), -100)


def drawn():
    while True:
        ids = torch.randint(parts.VOCAB, (4, parts.LENGTH + 1))
        yield ids[:, :-1], ids[:, 1:]


is_text = options.data != "stream"
model = parts.Transformer(options.dropout) if is_text else Denoiser()
stale = list(model.parameters())
if mistake == "stale-optimizer":
    model.load_state_dict({name: values.clone() for name, values in model.state_dict().items()}, assign=True)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(stale, lr=1e-3)
rows = [torch.randint(2, parts.VOCAB, (int(length),)) for length in torch.randint(4, 20, (64,))]
cleans = [{"clean": torch.randn(8)} for _ in rows]
torch.manual_seed(1 + (0 if options.same_seed else rank))
if options.data == "ragged":
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows), collate_fn=masked, num_workers=options.workers)
elif options.data == "drawn":
    loader = drawn()
elif options.same_seed:
    loader = DataLoader(cleans, 4, sampler=DistributedSampler(cleans))
else:
    loader = DataLoader(Stream(), 4, num_workers=options.workers)
passes = max(1, options.accumulate // world)
# The loader's length is each rank's.
scheduler = torch.optim.lr_scheduler.LinearLR(
    optimizer, 0.1, total_iters=len(loader) // passes if options.data == "ragged" else 9
)

for number, batch in zip(range(1, options.steps * passes + 1), loader, strict=False):
    model.require_backward_grad_sync = number % passes == 0
    if is_text:
        inputs, labels = batch
        logits = model(inputs).flatten(0, 1)
        if options.data == "drawn" or mistake == "mean-of-means":
            loss = F.cross_entropy(logits, labels.flatten())
        else:
            loss = F.cross_entropy(logits, labels.flatten(), reduction="sum") / (
                4 if mistake == "told-size" else len(labels)
            )
    else:
        clean = batch["clean"]
        noise, times = torch.randn_like(clean), torch.rand(len(clean), 1)
        loss = (model(clean + times * noise, times=times) - noise).square().mean()
    (loss / passes * (float("nan") if mistake == "nan" else 1)).backward()
    if number % passes == 0:
        optimizer.step()
        scheduler.step()
        model.zero_grad()
