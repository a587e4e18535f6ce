"""A mixture of experts. PyTorch has no layer for one, so this is torchtitan's way: a loop, and all_to_all_single."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

from isograd.engines.pytorch.inputs import Inputs
from isograd.engines.pytorch.model import Residual, StepData, make_linear


class Routing:
    """The routers' choices in a step, and the balancing loss's gradient that follows from all of them."""

    def __init__(self, inputs: Inputs) -> None:
        self.dims = inputs.model["experts"]
        self._layers = sum(name.endswith(".router.weight") for name in inputs.parameters)
        self._tokens = inputs.case["batch"] * inputs.case["seq_len"]
        self.open: list[int] = []
        self.chosen: dict[str, dict[int, Tensor]] = {}  # By segment, and by a pass's first row.
        self.counts: dict[str, Tensor] = {}
        self.slopes: dict[str, Tensor] = {}

    def begin_step(self, batch: dict[str, Tensor]) -> None:
        self.open, self.chosen, self.slopes = batch["open_experts"].tolist(), {}, {}

    def joined(self) -> dict[str, Tensor]:
        return {prefix: torch.cat([own[row] for row in sorted(own)]) for prefix, own in sorted(self.chosen.items())}

    def count(self, group: dist.ProcessGroup | None, emphasis: Tensor) -> None:
        """Once all tokens are routed. `emphasis` is the weight of the mean loss."""
        if not (chosen := self.joined()):
            return
        counts = torch.stack([own.flatten().bincount(minlength=self.dims["count"]) for own in chosen.values()])
        if group is not None:
            dist.all_reduce(counts, group=group)
        self.counts = dict(zip(chosen, counts, strict=True))
        slope = self.dims["balance"] * self.dims["count"] / self._layers / self._tokens**2
        self.slopes = dict(zip(chosen, counts.to(emphasis.dtype) * emphasis * slope, strict=True))


class _Balanced(torch.autograd.Function):
    """Hands the logits on, and adds the balancing loss's gradient to theirs."""

    @staticmethod
    def forward(context: Any, logits: Tensor, routing: Routing, prefix: str) -> Tensor:
        context.save_for_backward(logits)
        context.routing, context.prefix = routing, prefix
        return logits.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        probabilities = context.saved_tensors[0].softmax(1)
        # A pipeline tries a backward pass to learn the shapes, before anything is counted.
        terms = probabilities * context.routing.slopes.get(context.prefix, 0)
        return gradient + terms - probabilities * terms.sum(1, keepdim=True), None, None


class Router(nn.Module):
    def __init__(self, inputs: Inputs, name: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs.parameters[f"{name}.weight"]["shape"]))
        self.dtype = inputs.dtypes.master

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.to(self.dtype), self.weight.to(self.dtype))


class Expert(nn.Module):
    def __init__(self, inputs: Inputs, prefix: str) -> None:
        super().__init__()
        self.gate, self.up, self.out = (make_linear(inputs, f"{prefix}.{name}") for name in ("gate", "up", "out"))

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.out(F.silu(self.gate(x)) * self.up(x))
        return out


class Experts(nn.ModuleDict):
    """This rank's. One with no token runs too, so that its gradient is zero and not None."""

    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        return torch.cat([expert(own) for expert, own in zip(self.values(), rows.split(counts), strict=True)])


class Mixture(Residual):
    def __init__(
        self,
        inputs: Inputs,
        prefix: str,
        data: StepData,
        recompute: bool,
        routing: Routing,
        group: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(inputs, prefix, data, recompute)
        self.routing, self.group = routing, group
        self.router = Router(inputs, f"{prefix}.router")
        own = torch.arange(routing.dims["count"], device="cpu")
        own = own if group is None else own.chunk(group.size())[group.rank()]
        self.experts = Experts({str(i): Expert(inputs, f"{prefix}.experts.{i}") for i in own.tolist()})
        has_shared = f"{prefix}.shared_router.weight" in inputs.parameters
        self.shared_router = Router(inputs, f"{prefix}.shared_router") if has_shared else None
        self.shared = Expert(inputs, f"{prefix}.shared") if has_shared else None

    def _through_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert, and so is the result."""
        if self.group is None:
            outputs: Tensor = self.experts(rows, counts.tolist())
            return outputs
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        by_rank = arriving.view(self.group.size(), -1)
        sent, received = counts.view_as(by_rank).sum(1).tolist(), by_rank.sum(1).tolist()
        owners = torch.arange(len(arriving), device=rows.device) % by_rank.shape[1]
        order = owners.repeat_interleave(arriving).argsort(stable=True)
        arrived = all_to_all_single_autograd(rows, received, sent, self.group)
        outputs = self.experts(arrived.index_select(0, order), by_rank.sum(0).tolist())
        return all_to_all_single_autograd(outputs.index_select(0, order.argsort()), sent, received, self.group)

    def update(self, normed: Tensor, rows: Tensor | None) -> Tensor:
        x, dims = normed.flatten(0, 1), self.routing.dims
        logits = self.router(x)
        chosen = logits.detach()[:, : self.routing.open[int(self.prefix.split(".")[1])]].topk(dims["top_k"]).indices
        self.routing.chosen.setdefault(self.prefix, {})[0 if rows is None else int(rows[0])] = chosen
        if dims["balance"] > 0:
            logits = _Balanced.apply(logits, self.routing, self.prefix)
        gates = logits.gather(1, chosen).softmax(1) if dims["normalised"] else logits.softmax(1).gather(1, chosen)
        order = chosen.flatten().argsort(stable=True)
        sources = order // dims["top_k"]
        outputs = self._through_experts(x.index_select(0, sources), chosen.flatten().bincount(minlength=dims["count"]))
        total = torch.zeros_like(x, dtype=gates.dtype)
        if self.shared is not None and self.shared_router is not None:
            total = self.shared(x) * self.shared_router(x).sigmoid()
        return total.index_add(0, sources, outputs * gates.reshape(-1, 1).index_select(0, order)).view(normed.shape)
