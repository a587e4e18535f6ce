"""Repeats an optimizer's step in fp64 on a few elements of each tensor, by PyTorch's own plain rule."""

import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from isograd.audit.sums import spread_over
from isograd.pytorch.tensors import local
from isograd.record.holders import Holder
from isograd.record.step import setting
from isograd.trace.files import Json

_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
_PLAIN_KERNEL = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
_ELEMENTS = 16


def sample_of(values: Tensor) -> Tensor:
    """A copy, on the same device."""
    return spread_over(local(values).reshape(-1), _ELEMENTS).clone()


def _rule_of(optimizer: Optimizer) -> type[Optimizer] | None:
    """PyTorch's class whose step it takes, if that treats each element alone."""
    for kind in type(optimizer).__mro__:
        is_pytorchs = kind.__module__.startswith("torch.optim.")
        if is_pytorchs or not inspect.unwrap(kind.step).__module__.startswith("torch.optim."):  # type: ignore[attr-defined]
            return kind if is_pytorchs and kind.__name__ in _ELEMENTWISE else None
    return None


class _Sampled(NamedTuple):
    holder: Holder
    values: Tensor
    gradient: Tensor
    state: dict[str, Tensor]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors).to("cpu", torch.float64)


class Update:
    """Make it before the step, and call `misses` after it."""

    def __init__(self, optimizer: Optimizer | None, holders: dict[int, Holder]) -> None:
        self._rule = None if optimizer is None else _rule_of(optimizer)
        self._batches: list[tuple[Json, Json, list[_Sampled]]] = []
        self.name = "a hand-written update" if optimizer is None else type(optimizer).__name__
        if optimizer is None or self._rule is None:
            return
        # A fused kernel divides by the loss scale itself.
        self._scale = float(getattr(optimizer, "grad_scale", None) or 1)
        for group in optimizer.param_groups:
            settings = {key: setting(value) for key, value in group.items() if key != "params"} | _PLAIN_KERNEL
            batches: dict[Any, list[_Sampled]] = defaultdict(list)
            for holder in filter(None, (holders.get(id(tensor)) for tensor in group["params"])):
                self._sample(holder, optimizer.state.get(holder.tensor, {}), batches)
            self._batches += [(settings, dict(key[0]), sampled) for key, sampled in batches.items()]

    @staticmethod
    def _sample(holder: Holder, state: Json, batches: dict[Any, list[_Sampled]]) -> None:
        values, gradient = holder.values(), holder.own_gradient()
        # In fp16 a moment underflows, and that is no rounding.
        if gradient is None or gradient.shape != values.shape or values.numel() == 0 or values.dtype == torch.float16:
            return
        shaped = {key: v for key, v in state.items() if isinstance(v, Tensor) and (v.dim() or not values.dim())}
        shaped = {key: v for key, v in shaped.items() if key not in ("step", "mu_product", "eta", "mu")}
        if all(local(v).shape == values.shape for v in shaped.values()):
            scalars = tuple((key, setting(value)) for key, value in state.items() if key not in shaped)
            samples = {key: sample_of(v) for key, v in shaped.items()}
            batches[scalars, tuple(shaped), values.dtype, values.device].append(
                _Sampled(holder, sample_of(values), sample_of(gradient), samples)
            )

    def _repeat(self, rule: type[Optimizer], settings: Json, scalars: Json, sampled: list[_Sampled]) -> Tensor:
        values = _joined([one.values for one in sampled]).clone()
        values.grad = _joined([one.gradient for one in sampled]) / self._scale
        state = {key: torch.tensor(value, dtype=torch.float64) for key, value in scalars.items() if value is not None}
        state |= {key: _joined([one.state[key] for one in sampled]) for key in sampled[0].state}
        # Neither its constructor nor its hooks are called, so the job's own hooks do not see it.
        twin = object.__new__(rule)
        twin.defaults, twin.param_groups = settings, [settings | {"params": [values]}]
        twin.state = defaultdict(dict, {values: state})
        inspect.unwrap(rule.step)(twin)
        return values

    def misses(self) -> list[Json]:
        """For each batch of tensors with equal settings, the element that is farthest off beyond its own last bits."""
        found = []
        for settings, scalars, sampled in self._batches if self._rule is not None else ():
            before, after = (
                _joined([s.values for s in sampled]),
                _joined([sample_of(s.holder.values()) for s in sampled]),
            )
            right = self._repeat(self._rule or Optimizer, settings, scalars, sampled)
            eps, errors = torch.finfo(sampled[0].values.dtype).eps, (after - right).abs()
            at = int((errors - 2 * eps * before.abs()).argmax())
            owners = [one.holder.names[0] for one in sampled for _ in range(len(one.values))]
            figures = {"value": before[at], "move": after[at] - before[at], "right_move": right[at] - before[at]}
            figures["longest"] = (right - before).abs().max()
            found.append({"name": owners[at], "eps": eps} | {key: float(value) for key, value in figures.items()})
        return found


class Memory:
    """A sample of one tensor's state, as an optimizer's last step left it."""

    def __init__(self, optimizer: Optimizer) -> None:
        tensors = (t for group in optimizer.param_groups for t in group["params"] if t.grad is not None)
        self._tensor = next((t for t in tensors if not t.grad.is_sparse and local(t).numel() > 0), None)
        self._state = self._sampled(optimizer.state)

    def _sampled(self, states: Any) -> dict[str, Tensor]:
        state = states.get(self._tensor, {}) if self._tensor is not None else {}
        return {key: sample_of(v) for key, v in state.items() if type(v) in (Tensor, DTensor) and v.numel()}

    def changed_state(self, states: Any) -> tuple[Tensor, str] | None:
        now = self._sampled(states)
        for key, old in self._state.items():
            if self._tensor is not None and key in now and old.isfinite().all() and not now[key].cpu().equal(old.cpu()):
                return self._tensor, key
        return None
