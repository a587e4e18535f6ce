"""ddp.py with one mistake, which its loss curve does not show. Try: isograd verify -n 2 examples/ddp_mistake.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from toy import batches, make_model


def main() -> None:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for inputs, targets in batches():
        inputs, targets = inputs[rank::world], targets[rank::world]
        logits = model(inputs)
        # The mistake: each rank takes its own mean, though ranks have unequal numbers of tokens.
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
