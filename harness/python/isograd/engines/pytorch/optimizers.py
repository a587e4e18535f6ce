"""A rank's optimizers, and its loss scaler."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer

from isograd.engines.pytorch.groups import Groups
from isograd.engines.pytorch.inputs import Inputs, Layout
from isograd.pytorch.tensors import local, region_of


def by_mesh(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """PyTorch's multi-tensor kernels take tensors of one mesh at a time."""
    lists: dict[Any, list[nn.Parameter]] = {}
    for parameter in parameters:
        lists.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(lists.values())


def make_optimizers(
    inputs: Inputs, layout: Layout, groups: Groups, trained: dict[str, nn.Parameter]
) -> list[torch.optim.Optimizer]:
    settings, listed = inputs.optimizer, inputs.parameters
    usual: Any = torch.optim.AdamW, {"betas": tuple(settings["betas"]), "eps": settings["epsilon"], "fused": True}
    if settings["kind"] == "sgd":
        usual = torch.optim.SGD, {"momentum": settings["momentum"]}
    muon = torch.optim.Muon, {"momentum": settings["momentum"], "adjust_lr_fn": "match_rms_adamw"}
    optimizers: list[torch.optim.Optimizer] = []
    for is_muon, (kind, options) in enumerate((usual, muon)):
        own = {name: p for name, p in trained.items() if listed[name]["orthogonalised"] == is_muon}
        lists = [
            {"params": parameters, "weight_decay": settings["weight_decay"] if decays else 0.0}
            for decays in (True, False)
            for parameters in by_mesh([p for name, p in own.items() if listed[name]["decays"] == decays])
        ]
        if lists and layout.zero == 1 and not layout.fully_sharded:
            optimizers.append(
                ZeroRedundancyOptimizer(lists, kind, groups.along("dp_shard"), lr=settings["lr"][0], **options)
            )
        elif lists:
            optimizers.append(kind(lists, lr=settings["lr"][0], **options))
    return optimizers


class Scaler:
    """ShardedGradScaler over all ranks, so that stages and experts agree too. Outside fp16 it does nothing."""

    def __init__(self, inputs: Inputs, groups: Groups, trained: dict[str, nn.Parameter], device: torch.device) -> None:
        case = inputs.case
        self.real = ShardedGradScaler(
            device.type,
            init_scale=case.get("loss_scale", 1),
            growth_interval=case.get("growth_interval", 1),
            enabled=case["precision"] == "fp16",
            process_group=groups.all,
        )
        self._trained, self._overflow_step = trained, case.get("overflow_step")
        self._first = trained.get(next(name for name, entry in inputs.parameters.items() if entry["trains"]))
        # It looks at one optimizer's gradients, and cannot take DTensors of several meshes.
        self._view: Any = SimpleNamespace()
        self._one = torch.ones((), device=device)
        self.manifest: dict[str, Any] | None = None

    def begin_step(self) -> Tensor:
        """Returns the loss scale."""
        if self.real.is_enabled():
            self.manifest = {"scale": self.real.get_scale(), "skipped": True}
        return self.real.scale(self._one)

    def unscale(self, step: int) -> None:
        if self.manifest is None:
            return
        first = self._first
        if (
            step == self._overflow_step
            and first is not None
            and first.grad is not None
            and not any(region_of(first).offset)
        ):
            local(first.grad).view(-1)[:1] = torch.inf
        gradients = [SimpleNamespace(grad=local(p.grad)) for p in self._trained.values() if p.grad is not None]
        self._view.param_groups = [{"params": gradients}]
        self.real.unscale_(self._view)
        self._view.param_groups = []

    def step(self, update: Callable[[], None]) -> None:
        def take() -> None:
            update()
            self.manifest = self.manifest and self.manifest | {"skipped": False}

        self._view.step = take
        self.real.step(self._view)
        self.real.update()
