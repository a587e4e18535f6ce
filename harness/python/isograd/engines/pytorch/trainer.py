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
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from isograd.engines.inputs import IGNORED
from isograd.engines.pytorch.chunk import Chunk, sharded
from isograd.engines.pytorch.experts import Routing
from isograd.engines.pytorch.groups import Groups
from isograd.engines.pytorch.inputs import Inputs, Layout
from isograd.engines.pytorch.model import StepData
from isograd.engines.pytorch.optimizers import Scaler, by_mesh, make_optimizers
from isograd.engines.pytorch.parallelize import parallelize, split_experts
from isograd.pytorch.tensors import local, spec_of, whole
from isograd.trace.files import Json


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
        place = groups.place
        self.stage = place["pp"]
        self.passes = layout.rows[place["dp_replicate"] * layout.dp_shard + place["dp_shard"]]
        self.data = StepData(inputs, layout.positions[place["cp"]], place["tp"], device)
        self.routing = Routing(inputs)
        self.balances = bool(self.routing.dims and self.routing.dims["balance"] > 0)
        # The balancing loss needs all of a step's routing before its first backward pass.
        self.surveys = self.balances and (len(self.passes) > 1 or layout.pp > 1)
        own = layout.chunks[self.stage :: layout.pp]
        self.chunks = [Chunk(inputs, layout, segments, self.data, self.routing, groups, device) for segments in own]
        self.models = [parallelize(chunk, inputs, layout, groups, device) for chunk in self.chunks]
        self.parameters = {chunk.canonical(path): p for chunk in self.chunks for path, p in chunk.named_parameters()}
        self.trained = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.tied = self.trained.get("embed.weight") if inputs.model["tied"] and layout.pp > 1 else None
        self.tp_mesh = groups.mesh("tp") if layout.tp > 1 else None
        self.experts = [p for chunk in self.chunks for p in split_experts(chunk, layout) if p.requires_grad]
        self.optimizers = make_optimizers(inputs, layout, groups, self.trained)
        self.scaler = Scaler(inputs, groups, self.trained, device)
        self.schedule: Any = self._make_schedule() if layout.pp > 1 else None
        self.run_pass: Callable[..., Tensor] = self._pass
        if inputs.case["compiled_autograd"]:
            # Without `compile`, the graphs are captured all the same, and run by PyTorch's eager kernels.
            backend = "inductor" if inputs.case["compile"] else "aot_eager"
            self.run_pass = torch.compile(self._pass, backend=backend, dynamic=False)
        # It is a tensor, since compiled code would be compiled again for each number.
        self.loss_weight = torch.zeros((), dtype=inputs.dtypes.master, device=device)
        self.emphasis = self.loss_weight.clone()  # That of the mean loss.
        self.losses: list[Tensor] = []
        self.norm = torch.zeros(())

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
        if self.balances and not self.surveys:
            self.routing.count(self.groups.data_parallel, self.emphasis)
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

    def _rounds(self, batch: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """The tokens, targets and rows of each pass, or of each run of the schedule."""
        together = self.layout.microbatches if self.schedule is not None else 1
        needs_rows = self.data.kept or self.data.is_packed or self.routing.dims
        for first in range(0, len(self.passes), together):
            begin, end = self.passes[first][0], self.passes[first + together - 1][1]
            ids, targets = (self.data.cut(batch[key][begin:end]) for key in ("inputs", "targets"))
            yield ids, targets, torch.arange(begin, end, device=self.device) if needs_rows else None

    def _survey(self, batch: dict[str, Tensor]) -> None:
        for ids, targets, rows in self._rounds(batch):
            if self.schedule is not None:
                self._run_schedule(self.schedule.eval, ids, targets, rows)
                continue
            with torch.no_grad():
                self.models[0](ids, rows)
        self.routing.count(self.groups.data_parallel, self.emphasis)

    def compute_gradients(self, step: int) -> None:
        """Afterwards the gradients are reduced, and not yet clipped."""
        batch = self.inputs.batch(step)
        self.data.load(batch)
        if self.routing.dims:
            self.routing.begin_step(batch)
        # Rows count unequal numbers of tokens, and PyTorch averages over the replicas.
        self.emphasis.copy_(self.scaler.begin_step() * self.layout.dp)
        self.loss_weight.copy_(self.emphasis / int(batch["targets"].ne(IGNORED).sum()))
        with loss_parallel() if self.tp_mesh is not None else nullcontext():
            if self.surveys:
                self._survey(batch)
            self.losses = []
            for parameter in self.trained.values():
                parameter.grad = None
            for number, (ids, targets, rows) in enumerate(self._rounds(batch), 1):
                if self.schedule is not None:
                    self._run_schedule(self.schedule.step, ids, targets, rows)
                    continue
                with self._synchronising(number == len(self.passes)):
                    self.losses.append(self.run_pass(ids, targets, rows).detach())
        self._finish_sums()
        self.scaler.unscale(step)

    def _finish_sums(self) -> None:
        # DTensor puts some sums off, and would then do them twice: for the norm, and for the update.
        for p in self.trained.values() if self.tp_mesh is not None else ():
            if isinstance(p, DTensor) and isinstance(p.grad, DTensor) and p.grad.placements != p.placements:
                p.grad = p.grad.redistribute(placements=p.placements)
        if experts := [local(p.grad) for p in self.experts if p.grad is not None]:
            # An expert has the tokens of ep ranks. FSDP has averaged over its other ranks, and DDP has ignored it.
            if (copies := self.groups.same_experts()) is not None and not self.layout.fully_sharded:
                for gradient in experts:
                    dist.all_reduce(gradient, group=copies.get_group(0))
            torch._foreach_div_(experts, self.layout.ep if self.layout.fully_sharded else self.layout.dp)
        if self.tied is not None and self.tied.grad is not None:
            # torch.distributed.pipelining leaves weights that two stages share to the user.
            dist.all_reduce(local(self.tied.grad), group=self.groups.tied)

    def _run_schedule(self, run: Callable[..., Any], ids: Tensor, targets: Tensor, rows: Tensor | None) -> None:
        losses: list[Tensor] = []
        options: dict[str, Any] = {} if rows is None else {"rows": rows}
        if self.stage == self.layout.pp - 1:
            options |= {"target": targets, "losses": losses}
        with ExitStack() as scope:
            # The schedule has DDP reduce in the last backward by itself. Its first, trial forward must not arm DDP too.
            for model in self.models:
                if isinstance(model, DistributedDataParallel):
                    scope.enter_context(model.no_sync())
            run(*([ids] if self.stage == 0 else []), return_outputs=False, **options)
        self.losses += [loss.detach() for loss in losses]

    def _global_norm(self) -> Tensor:
        """Computed as in torchtitan, since clip_grad_norm_ handles neither several meshes nor other stages."""
        experts = set(self.experts)
        counted = [p for p in self.trained.values() if (p is not self.tied or self.stage == 0) and p not in experts]
        squares = torch.zeros((), dtype=self.inputs.dtypes.master, device=self.device)
        if self.groups.experts is not None:
            squares += whole(nn.utils.get_total_norm([p.grad for p in self.experts if p.grad is not None])).square()
            dist.all_reduce(squares, group=self.groups.experts)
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
        if (limit := self.inputs.optimizer["clip_norm"]) > 0:
            for parameters in by_mesh(list(self.trained.values())):
                nn.utils.clip_grads_with_norm_(parameters, limit, self.norm)

        def take() -> None:
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = self.inputs.optimizer["lr"][step]
                optimizer.step()

        self.scaler.step(take)

    def choices(self) -> dict[str, Tensor]:
        """Of the latest step, as a trace names them."""
        experts = {f"experts/{prefix}": chosen for prefix, chosen in self.routing.joined().items()}
        experts |= {f"counts/{prefix}": counts for prefix, counts in self.routing.counts.items()}
        rows = torch.arange(self.passes[0][0], self.passes[-1][1], device=self.device)
        return experts and experts | {"tokens": (rows[:, None] * self.inputs.case["seq_len"] + self.data.own).flatten()}

    def totals(self, step: int) -> Json:
        """The latest step's part of a manifest. Waits for the device."""
        begin, end = self.passes[0][0], self.passes[-1][1]
        targets = self.data.cut(self.inputs.batch(step)["targets"][begin:end])
        return {
            "loss_sum": sum(float(loss) for loss in self.losses) / float(self.loss_weight),
            "loss_tokens": int(targets.ne(IGNORED).sum()) if self.losses else 0,
            "tokens": targets.numel(),
            "rows": self.passes,
            "positions": self.data.pieces if self.layout.cp > 1 else [],
            "scaling": self.scaler.manifest,
            "clipping": {"norm": float(self.norm)},
            "lr": self.inputs.optimizer["lr"][step],
        }

    def state_bytes(self) -> Json:
        states = [state for own in self.optimizers for state in getattr(own, "optim", own).state.values()]
        return {
            "parameter_bytes": storage_bytes(iter(self.parameters.values())),
            "gradient_bytes": storage_bytes(parameter.grad for parameter in self.parameters.values()),
            "optimizer_bytes": storage_bytes(value for state in states for value in state.values()),
        }

    def checkpoint(self, folder: Path, load: bool) -> None:
        """Saves or loads through torch.distributed.checkpoint, under names that every layout shares."""
        joined = nn.ModuleDict({f"chunk{index}": model for index, model in enumerate(self.models)})
        optimizers = self.optimizers
        flat = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
        weights, states = state_dict.get_state_dict(joined, optimizers, options=flat)

        def shared_name(key: str) -> str:
            return self.chunks[0].canonical(".".join(part for part in key.split(".") if not part.startswith("chunk")))

        stored: Json = {shared_name(key): value for key, value in (weights | states).items()}
        stored["scaler"] = self.scaler.real.state_dict()
        if not load:
            dcp.save(stored, checkpoint_id=folder, process_group=self.groups.all)
            return
        dcp.load(stored, checkpoint_id=folder, process_group=self.groups.all)
        self.scaler.real.load_state_dict(stored["scaler"])
        weights = {key: stored[shared_name(key)] for key in weights}
        states = {key: stored[shared_name(key)] for key in states}
        state_dict.set_state_dict(joined, optimizers, model_state_dict=weights, optim_state_dict=states, options=flat)
