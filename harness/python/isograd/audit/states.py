"""The weights and the optimizers' state at a save, and again before the first update after a load."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.audit.check import with_numbers
from isograd.audit.gradients import describe, distinct
from isograd.audit.sums import sums_of_part
from isograd.pytorch.tensors import local
from isograd.record.adapter import Function, patch
from isograd.record.models import Models
from isograd.record.step import setting
from isograd.trace.files import Json


def state_of(models: Models) -> Json:
    optimizers = list(filter(None, (reference() for reference in models.optimizers)))
    pieces = []
    for holder in [*models.holders.values(), *models.shards.values()]:
        values, kinds = holder.values(), {}
        counts: Json = {}
        if holder.tensor.requires_grad and id(holder.tensor) in models.holders:
            kinds["parameter"] = values
        for state in (optimizer.state.get(holder.tensor, {}) for optimizer in optimizers):
            tensors = {key: local(v) for key, v in state.items() if type(v).__name__ in ("Tensor", "DTensor")}
            kinds |= {key: v for key, v in tensors.items() if v.shape == values.shape and v.is_floating_point()}
            counts |= {"count": setting(state["step"])} if "step" in state else {}
        for kind, held in kinds.items():
            for part in distinct(holder.parts):
                sums = sums_of_part(part.cut(held), part.region)
                pieces.append(describe(part) | counts | {"state": kind, "sums": sums})
    return dict(with_numbers({"pieces": pieces}))


def follow_checkpoints(auditor: Any) -> None:
    def save(real: Function, *arguments: Any, **options: Any) -> Any:
        result = real(*arguments, **options)
        # torch.save also writes logs and samples.
        if arguments and not isinstance(arguments[0], Tensor | list | tuple):
            auditor.note_save()
        return result

    def load(real: Function, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        result = real(owner, *arguments, **options)
        auditor.note_load(owner if isinstance(owner, nn.Module) else None)
        return result

    patch(Optimizer, "state_dict", save)
    # Under both its names, or it could no longer be pickled for another process.
    patch(torch.serialization, "save", save)
    torch.save = torch.serialization.save
    for owner in (Optimizer, nn.Module):
        patch(owner, "load_state_dict", load)
