"""One rank's training of one case. A step is compute_gradients, then update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from isograd.engines.pytorch.groups import Groups
from isograd.engines.pytorch.inputs import IGNORED, Inputs, Layout
from isograd.engines.pytorch.model import Chunk, Masks, sharded
from isograd.engines.pytorch.parallelize import parallelize
from isograd.pytorch.tensors import local, spec_of, whole
from isograd.trace.files import Json


def by_mesh(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """PyTorch's multi-tensor kernels take tensors of one mesh at a time."""
    lists: dict[Any, list[nn.Parameter]] = {}
    for parameter in parameters:
        lists.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return list(lists.values())


def storage_bytes(tensors: Iterator[Any]) -> int:
    storages = (local(tensor).untyped_storage() for tensor in tensors if isinstance(tensor, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def summed_loss(logits: Tensor, targets: Tensor, dtype: torch.dtype, block: int = 1 << 26) -> Tensor:
    """Widens `block` logits at a time. All at once, backward holds three fp32 copies: 12.6 GB for llama-8b."""
    if logits.dtype == dtype or logits.numel() <= block:
        return F.cross_entropy(logits.to(dtype), targets, ignore_index=IGNORED, reduction="sum")
    rows = max(1, block // logits.shape[1])
    parts = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.stack([summed_loss(part.to(dtype), own, dtype) for part, own in parts]).sum()


class Trainer:
    def __init__(self, inputs: Inputs, layout: Layout, groups: Groups, device: torch.device) -> None:
        self.inputs, self.layout, self.groups, self.device = inputs, layout, groups, device
        self.stage = groups.index("pp")
        self.passes = layout.rows[groups.index("dp_replicate") * layout.dp_shard + groups.index("dp_shard")]
        self.masks = Masks(inputs.case["dropout"], groups.index("tp"))
        own = layout.chunks[self.stage :: layout.pp]
        self.chunks = [Chunk(inputs, layout, segments, self.masks, device) for segments in own]
        self.models = [parallelize(chunk, inputs, layout, groups, device) for chunk in self.chunks]
        self.parameters = {chunk.canonical(path): p for chunk in self.chunks for path, p in chunk.named_parameters()}
        self.trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.tied = self.trained.get("embed.weight") if inputs.model["tied"] and layout.pp > 1 else None
        self.tp_mesh = groups.mesh("tp") if layout.tp > 1 else None
        self.optimizer = self._make_optimizer()
        self.schedule: Any = self._make_schedule() if layout.pp > 1 else None
        self.run_pass: Callable[..., Tensor] = self._pass
        if inputs.case["compiled_autograd"]:
            # Without `compile`, the graphs are captured all the same, and run by PyTorch's eager kernels.
            backend = "inductor" if inputs.case["compile"] else "aot_eager"
            self.run_pass = torch.compile(self._pass, backend=backend, dynamic=False)
        # It is a tensor, since compiled code would be compiled again for each number.
        self.loss_weight = torch.zeros((), dtype=inputs.dtypes.master, device=device)
        self.losses: list[Tensor] = []
        self.norm = torch.zeros(())

    def _make_optimizer(self) -> torch.optim.Optimizer | None:
        settings, listed = self.inputs.optimizer, self.inputs.parameters
        groups = [
            {"params": parameters, "weight_decay": settings["weight_decay"] if decays else 0.0}
            for decays in (True, False)
            for parameters in by_mesh([p for name, p in self.trained.items() if listed[name]["decays"] == decays])
        ]
        if not groups:
            return None
        kind: Any = torch.optim.SGD
        options = {"momentum": settings["momentum"]}
        if settings["kind"] == "adamw":
            kind = torch.optim.AdamW
            options = {"betas": tuple(settings["betas"]), "eps": settings["epsilon"], "fused": True}
        if self.layout.zero == 1 and not self.layout.fully_sharded:
            return ZeroRedundancyOptimizer(groups, kind, self.groups.along("dp_shard"), lr=settings["lr"][0], **options)
        optimizer: torch.optim.Optimizer = kind(groups, lr=settings["lr"][0], **options)
        return optimizer

    def _make_schedule(self) -> Any:
        layout, group = self.layout, self.groups.along("pp")
        stages = [
            pipelining.PipelineStage(model, self.stage + i * layout.pp, len(layout.chunks), self.device, group=group)
            for i, model in enumerate(self.models)
        ]
        kind = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
        }[layout.schedule]
        own = stages[0] if layout.schedule in ("gpipe", "1f1b") else stages
        return kind(own, layout.microbatches, loss_fn=self._loss, scale_grads=False)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits, targets, master = logits.flatten(0, 1), targets.flatten(), self.inputs.dtypes.master
        if self.tp_mesh is None:
            return summed_loss(logits, targets, master) * self.loss_weight
        logits = sharded(logits.to(master), self.tp_mesh, 1, self.inputs.model["vocab"])
        total = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
        return (total.to_local() if isinstance(total, DTensor) else total) * self.loss_weight

    def _pass(self, ids: Tensor, targets: Tensor, rows: Tensor | None) -> Tensor:
        loss = self._loss(self.models[0](ids, rows), targets)
        loss.backward()
        return loss

    def _synchronising(self, last: bool) -> AbstractContextManager[Any]:
        model = self.models[0]
        if isinstance(model, FSDPModule):
            # From ZeRO-2 on, each pass scatters its gradients, or every rank would hold them whole until the last.
            model.set_requires_gradient_sync(last or self.layout.zero >= 2)
            model.set_requires_all_reduce(last)
            model.set_reshard_after_backward(last or self.layout.zero >= 2)
        return model.no_sync() if isinstance(model, DistributedDataParallel) and not last else nullcontext()

    def compute_gradients(self, step: int) -> None:
        """Afterwards the gradients are reduced, and not yet clipped."""
        batch = self.inputs.batch(step)
        self.masks.kept = {key[5:]: mask.to(self.device) for key, mask in batch.items() if key.startswith("keep/")}
        # Rows count unequal numbers of tokens, and PyTorch averages over the replicas.
        self.loss_weight.fill_(self.layout.dp / int(batch["targets"].ne(IGNORED).sum()))
        self.losses = []
        for parameter in self.trained.values():
            parameter.grad = None
        together = self.layout.microbatches if self.schedule is not None else 1
        with loss_parallel() if self.tp_mesh is not None else nullcontext():
            for first in range(0, len(self.passes), together):
                begin, end = self.passes[first][0], self.passes[first + together - 1][1]
                ids, targets = (batch[key][begin:end].to(self.device) for key in ("inputs", "targets"))
                rows = torch.arange(begin, end, device=self.device) if self.masks.kept else None
                if self.schedule is not None:
                    self._run_schedule(ids, targets, rows)
                    continue
                with self._synchronising(first + 1 == len(self.passes)):
                    self.losses.append(self.run_pass(ids, targets, rows).detach())
        self._finish_sums()

    def _finish_sums(self) -> None:
        # DTensor puts some sums off, and would then do them twice: for the norm, and for the update.
        for p in self.trained.values() if self.tp_mesh is not None else ():
            if isinstance(p, DTensor) and isinstance(p.grad, DTensor) and p.grad.placements != p.placements:
                p.grad = p.grad.redistribute(placements=p.placements)
        if self.tied is not None and self.tied.grad is not None:
            # torch.distributed.pipelining leaves weights that two stages share to the user.
            dist.all_reduce(local(self.tied.grad), group=self.groups.tied)

    def _run_schedule(self, ids: Tensor, targets: Tensor, rows: Tensor | None) -> None:
        losses: list[Tensor] = []
        options: dict[str, Any] = {} if rows is None else {"rows": rows}
        if self.stage == self.layout.pp - 1:
            options |= {"target": targets, "losses": losses}
        with ExitStack() as scope:
            # The schedule has DDP reduce in the last backward by itself. Its first, trial forward must not arm DDP too.
            for model in self.models:
                if isinstance(model, DistributedDataParallel):
                    scope.enter_context(model.no_sync())
            self.schedule.step(*([ids] if self.stage == 0 else []), return_outputs=False, **options)
        self.losses += [loss.detach() for loss in losses]

    def _global_norm(self) -> Tensor:
        """Computed as in torchtitan, since clip_grad_norm_ handles neither several meshes nor other stages."""
        counted = [p for p in self.trained.values() if p is not self.tied or self.stage == 0]
        squares = torch.zeros((), dtype=self.inputs.dtypes.master, device=self.device)
        # DDP leaves plain tensors of tensor parallelism's parts, which get_total_norm would take for whole ones.
        parts = {p for p in counted if not isinstance(p, DTensor) and (spec := spec_of(p)) and spec.is_sharded()}
        if parts:
            squares += nn.utils.get_total_norm([p.grad for p in counted if p in parts and p.grad is not None]).square()
            dist.all_reduce(squares, group=self.groups.along("tp"))
        for parameters in by_mesh([p for p in counted if p not in parts]):
            squares += whole(nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])).square()
        if self.layout.pp > 1:
            dist.all_reduce(squares, group=self.groups.along("pp"))
        return squares.sqrt()

    def update(self, step: int) -> None:
        self.norm = self._global_norm()
        if self.optimizer is None:
            return
        if (limit := self.inputs.optimizer["clip_norm"]) > 0:
            for parameters in by_mesh(list(self.trained.values())):
                nn.utils.clip_grads_with_norm_(parameters, limit, self.norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.inputs.optimizer["lr"][step]
        self.optimizer.step()

    def totals(self, step: int) -> Json:
        """The latest step's part of a manifest. Waits for the device."""
        begin, end = self.passes[0][0], self.passes[-1][1]
        counted = int(self.inputs.batch(step)["targets"][begin:end].ne(IGNORED).sum()) if self.losses else 0
        return {
            "loss_sum": sum(float(loss) for loss in self.losses) / float(self.loss_weight),
            "loss_tokens": counted,
            "tokens": (end - begin) * self.inputs.case["seq_len"],
            "rows": self.passes,
            "clipping": {"norm": float(self.norm)},
            "lr": self.inputs.optimizer["lr"][step],
        }

    def state_bytes(self) -> Json:
        states = getattr(self.optimizer, "optim", self.optimizer).state.values() if self.optimizer else []
        return {
            "parameter_bytes": storage_bytes(iter(self.parameters.values())),
            "gradient_bytes": storage_bytes(parameter.grad for parameter in self.parameters.values()),
            "optimizer_bytes": storage_bytes(value for state in states for value in state.values()),
        }

    def checkpoint(self, folder: Path, load: bool) -> None:
        """Saves or loads through torch.distributed.checkpoint, under names that every layout shares."""
        joined = nn.ModuleDict({f"chunk{index}": model for index, model in enumerate(self.models)})
        optimizers = [self.optimizer] if self.optimizer else []
        flat = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
        weights, states = state_dict.get_state_dict(joined, optimizers, options=flat)

        def shared_name(key: str) -> str:
            return self.chunks[0].canonical(".".join(part for part in key.split(".") if not part.startswith("chunk")))

        stored: Json = {shared_name(key): value for key, value in (weights | states).items()}
        if not load:
            dcp.save(stored, checkpoint_id=folder, process_group=self.groups.all)
            return
        dcp.load(stored, checkpoint_id=folder, process_group=self.groups.all)
        weights = {key: stored[shared_name(key)] for key in weights}
        states = {key: stored[shared_name(key)] for key in states}
        state_dict.set_state_dict(joined, optimizers, model_state_dict=weights, optim_state_dict=states, options=flat)
