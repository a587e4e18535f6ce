"""One checked step, and the record that it makes."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.audit.activations import Activations, fingerprint
from isograd.audit.gradients import Gradients
from isograd.audit.schedule import level_of
from isograd.audit.sums import sums_of_whole
from isograd.audit.updates import Memory, Update
from isograd.record.adapter import parameters_of
from isograd.record.models import Models
from isograd.record.passes import plain, tensors_in
from isograd.record.step import setting, settings_of
from isograd.trace.files import Json
from isograd.trace.steps import Call

_MOST_PASSES = 512
_MOST_BUFFERS = 256
_COARSE_EPS = {"bf16": 2.0**-7, "fp16": 2.0**-10, "fp32": 2.0**-23}


def with_numbers(record: Any) -> Any:
    """Replaces its tensors by numbers or lists of them, and waits only once for each device."""
    places: dict[torch.device, list[tuple[Any, Any]]] = defaultdict(list)
    pending = [record]
    while pending:
        item = pending.pop()
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            if isinstance(value, Tensor):
                places[value.device].append((item, key))
            elif isinstance(value, dict | list):
                pending.append(value)
    for found in places.values():
        numbers = iter(torch.cat([item[key].reshape(-1).double() for item, key in found]).tolist())
        for item, key in found:
            taken = [next(numbers) for _ in range(item[key].numel())]
            item[key] = taken if item[key].dim() else (bool if item[key].dtype == torch.bool else float)(taken[0])
    return record


class Check:
    def __init__(self, index: int, number: int, models: Models, own_work: Callable[[], Any], recomputes: bool) -> None:
        """`number` counts the checked steps. `recomputes` says that an earlier one has called modules in backward."""
        self.index, self._models = index, models
        self.gradients = Gradients(models, own_work, with_frozen=number == 0)
        self.activations = Activations(models.paths, number, keeps_inputs=recomputes or number < 2)
        self.has_ended = False  # An optimizer has stepped, and others still may.
        self.notes: Json = {}
        self.limits: dict[int, float] = {}  # By which each tensor, by id, has been clipped.
        self._passes: list[Json] = []
        self._clips: list[Json] = []
        self._clipped: list[Any] = []
        self._optimizers: list[Json] = []
        self._stepping: list[int] = []
        self._update: Update | None = None
        self._peers: set[int] = set()
        self._kept: dict[int, str] = {}  # By optimizer, a tensor that has the gradient of its last step.
        self.noise: list[Json] = []

    def begin_pass(self, given: Any, batch: Json | None, is_trained: bool, is_later: bool) -> None:
        if len(self._passes) < _MOST_PASSES and (found := fingerprint(given)) is not None:
            is_derived = is_later or next(tensor.requires_grad for _, tensor in tensors_in(given))
            self._passes.append(
                found | {"is_derived": is_derived, "is_trained": is_trained, "after": self.gradients.passes}
            )
            # A script may also cut its own part out of a batch that all ranks load.
            if batch is not None and len(self._passes) == 1 and found["shapes"][0] in batch["shapes"]:
                self.notes["batch"] = batch["digest"]

    def note_buffers(self) -> None:
        exempt = {
            path for module, path in self._models.paths.items() if isinstance(module, nn.modules.batchnorm._NormBase)
        }
        named = [(name, plain(b)) for name, b in self._models.buffers() if name.rpartition(".")[0] not in exempt]
        self.notes["buffers"] = [
            {"name": name, "sums": sums_of_whole(values)}
            for name, values in named[:_MOST_BUFFERS]
            if values is not None and values.is_floating_point() and 0 < values.numel() <= 1 << 20
        ]

    def note_call(self, call: Call, is_in_model: bool, is_in_backward: bool) -> None:
        if call.operation in ("all_reduce", "reduce_scatter") and call.precision in _COARSE_EPS:
            self.notes["reduction_eps"] = max(self.notes.get("reduction_eps", 0), _COARSE_EPS[call.precision])
        if call.peer is not None and not (is_in_model or is_in_backward):
            self._peers.add(call.peer)
        if is_in_model and not is_in_backward and len(call.ranks) > 1 and call.operation != "broadcast":
            self.notes["gathers" if call.operation == "all_gather" else "exchanges"] = True

    def before_backward(self, roots: Any, stepped_last: set[int]) -> None:
        if self.gradients.passes == 0:
            self._kept = {key: name for key, name in self.gradients.carried().items() if key in stepped_last}
        self.gradients.before_backward()
        losses = (plain(root) for _, root in tensors_in(roots) if root.numel() == 1)
        if (loss := next((loss for loss in losses if loss is not None), None)) is not None:
            self.notes["loss"] = loss.reshape(()).clone()

    def before_clipping(self, tensors: list[Tensor], limit: float, by_norm: bool) -> None:
        earlier, fresh = dict(self.limits), [tensor for tensor in tensors if id(tensor) not in self.limits]
        self.limits |= {id(tensor): min(limit, earlier.get(id(tensor), math.inf)) for tensor in tensors}
        self._clipped = self._models.holders_of(tensors) if by_norm and math.isfinite(limit) else []
        if not self._clipped:
            self.gradients.note_gradients("given", self._models.holders_of(fresh))
            return
        # An earlier call may have changed them, or a loss scaler since.
        self.gradients.note_gradients("given", self._clipped, clip=len(self._clips))
        if any(earlier.get(id(tensor), math.inf) < math.inf for tensor in tensors):
            self.gradients.unfollow(tensors)
        is_read = all(holder.tensor.grad is None or holder.own_gradient() is not None for holder in self._clipped)
        self._clips.append({"limit": limit, "is_whole": is_read and len(self._clipped) == len(tensors)})

    def after_clipping(self) -> None:
        self.gradients.note_gradients("clipped", self._clipped)
        self._clipped = []

    def before_step(self, groups: list[Json], optimizer: Optimizer | None, memory: Memory | None) -> None:
        models, tensors = self._models, parameters_of(groups)
        if not self._stepping:
            self.gradients.note_parameters()
        self._stepping.append(id(optimizer))
        if unused := models.unused(tensors):
            self.notes["unused_by_model"] = unused
        self.gradients.note_gradients("applied", models.holders_of(tensors), optimizer=len(self._stepping) - 1)
        states = {} if optimizer is None else optimizer.state
        for group in groups:
            for holder in models.holders_of(group["params"]):
                count = setting(states.get(holder.tensor, {}).get("step"))
                self.gradients.note(holder, group=len(self._optimizers), **({} if count is None else {"count": count}))
            self._optimizers.append(settings_of(group))
        if (
            memory is not None
            and (change := memory.changed_state(states))
            and (owners := models.holders_of([change[0]]))
        ):
            self.notes["changed_state"] = {"name": owners[0].names[0], "key": change[1]}
        self._update = Update(optimizer, models.holders | models.shards)

    def after_step(self) -> None:
        if (update := self._update) is not None:
            self._update, misses = None, update.misses()
            self.notes.setdefault("updates", []).extend(misses)
            self.notes |= {} if misses else {"unknown_rule": update.name}

    @property
    def is_taken(self) -> bool:
        return bool(self._stepping)

    def _lost_passes(self) -> int:
        """Those whose samples reach none of the optimizers that step."""
        dropped = min((self.gradients.dropped.get(key, 0) for key in self._stepping), default=0)
        kept = {found["digest"] for found in self._passes if found["after"] >= dropped}
        return sum(not found["is_derived"] and found["digest"] not in kept for found in self._passes)

    def close(self) -> Json:
        self.gradients.leave()
        data = [found for found in self._passes if not found["is_derived"]]
        rows = {found["shapes"][0][0] for found in data}
        kept = (self._kept.get(key) for key in self._stepping if key not in self.gradients.dropped)
        record = {
            "step": self.index,
            "level": level_of(self.index),
            "is_taken": self.is_taken,
            "inputs": [found["digest"] for found in self._passes],
            "samples": sum(found["shapes"][0][0] for found in data if found["is_trained"]),
            "not_zeroed": next((name for name in kept if name and self.gradients.has_source(name)), None),
            "lost_passes": self._lost_passes(),
            "noise": [draw for draw in self.noise if draw.pop("rows") in rows],
            "peers": sorted(self._peers),
            "clips": self._clips,
            "groups": self._optimizers,
        }
        return dict(with_numbers(record | self.notes | self.gradients.json() | self.activations.json()))
