"""The reference models as plain modules. A module's path is the prefix of its segment."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.utils.checkpoint import checkpoint

from isograd.engines.pytorch.inputs import Inputs
from isograd.engines.pytorch.ring import ring_attention


class StepData:
    """What the modules need of a step beside its tokens. They look it up by the numbers of a pass's rows."""

    def __init__(self, inputs: Inputs, pieces: list[list[int]], tp_index: int, device: torch.device) -> None:
        self.rate, self.is_packed = inputs.case["dropout"], inputs.case.get("packing", False)
        self.pieces, self.tp_index = pieces, tp_index
        self.own = torch.cat([torch.arange(*piece, device=device) for piece in pieces])  # This rank's positions.
        self.kept: dict[str, Tensor] = {}
        self.documents: dict[str, Tensor] = {}

    def cut(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.own.device)
        return rows if len(self.pieces) == 1 else rows[:, self.own]

    def load(self, batch: dict[str, Tensor]) -> None:
        self.kept = {key[5:]: self.cut(mask) for key, mask in batch.items() if key.startswith("keep/")}
        self.documents = {key: self.cut(batch[key]) for key in ("positions", "starts") if key in batch}

    def dropout(self, x: Tensor, site: str, rows: Tensor | None) -> Tensor:
        """With the exported masks, which are the same in every layout."""
        if self.rate == 0:
            return x
        kept = self.kept[site][rows]
        if isinstance(x, DTensor):
            kept = distribute_tensor(kept, x.device_mesh, x.placements, src_data_rank=None)
        elif kept.shape != x.shape:
            kept = kept.narrow(-1, self.tp_index * x.shape[-1], x.shape[-1])
        dropped: Tensor = x * kept / (1 - self.rate)
        return dropped


class Norm(nn.Module):
    """RMSNorm in a Llama, and else LayerNorm. FSDP may have gathered its weights in another dtype than the stream's."""

    def __init__(self, inputs: Inputs, width: int) -> None:
        super().__init__()
        self.epsilon, self.dtypes = inputs.model["norm_epsilon"], inputs.dtypes
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = None if inputs.model["family"] == "llama" else nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.epsilon)
        # As autocast does on a GPU. The CPU's kernel would sum the weights' gradients in bf16.
        x, weight, bias = (tensor.to(self.dtypes.master) for tensor in (x, self.weight, self.bias))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.epsilon)


class Table(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        # The CPU's kernel would sum a frequent token's gradients in bf16.
        widens = self.weight.dtype == torch.bfloat16 and self.weight.device.type == "cpu"
        return F.embedding(input, self.weight.float() if widens else self.weight)


def make_linear(inputs: Inputs, name: str) -> nn.Linear:
    outputs, width = inputs.parameters[f"{name}.weight"]["shape"]
    return nn.Linear(width, outputs, bias=f"{name}.bias" in inputs.parameters)


class Embedding(nn.Module):
    def __init__(self, inputs: Inputs, data: StepData) -> None:
        super().__init__()
        dims = inputs.model
        self.data, self.dtypes = data, inputs.dtypes
        self.tokens = Table(dims["vocab"], dims["hidden"])
        self.positions = nn.Embedding(dims["positions"], dims["hidden"]) if dims["positions"] else None

    def forward(self, ids: Tensor, rows: Tensor | None) -> Tensor:
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self._positions(self.positions.weight, rows)
        return self.data.dropout(x, "embed", rows).to(self.dtypes.stream)

    def _positions(self, table: Tensor, rows: Tensor | None) -> Tensor:
        if not self.data.is_packed:
            return torch.cat([table[begin:end] for begin, end in self.data.pieces])
        places = self.data.documents["positions"][rows]
        if isinstance(table, DTensor):
            places = DTensor.from_local(places, table.device_mesh, [Replicate()], run_check=False)
        return F.embedding(places, table.to(self.dtypes.master))


class Normed(nn.Module):
    """A segment that starts with a norm."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.dtypes = inputs.dtypes
        self.norm = Norm(inputs, inputs.model["hidden"])
        # Where tensor parallelism begins, once for all projections.
        self.enter = nn.Identity()

    def normed(self, x: Tensor) -> Tensor:
        entered: Tensor = self.enter(self.norm(x))
        return entered.to(self.dtypes.working)


class Residual(Normed):
    """x + update(norm(x))."""

    def __init__(self, inputs: Inputs, prefix: str, data: StepData, recompute: bool) -> None:
        super().__init__(inputs)
        self.prefix, self.data, self.recompute = prefix, data, recompute

    def update(self, normed: Tensor, rows: Tensor | None) -> Tensor:
        raise NotImplementedError

    def branch(self, x: Tensor, rows: Tensor | None) -> Tensor:
        return self.data.dropout(self.update(self.normed(x), rows).to(x.dtype), f"{self.prefix}.residual", rows)

    def forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        out: Tensor = checkpoint(self.branch, x, rows, use_reentrant=False) if self.recompute else self.branch(x, rows)
        return x + out


class Projected(Residual):
    """Its update is out(core(x))."""

    def __init__(self, inputs: Inputs, prefix: str, data: StepData, recompute: bool) -> None:
        super().__init__(inputs, prefix, data, recompute)
        self.out = make_linear(inputs, f"{prefix}.out")

    def core(self, x: Tensor, rows: Tensor | None) -> Tensor:
        raise NotImplementedError

    def update(self, normed: Tensor, rows: Tensor | None) -> Tensor:
        out: Tensor = self.out(self.data.dropout(self.core(normed, rows), f"{self.prefix}.hidden", rows))
        return out


class Attention(Projected):
    def __init__(
        self,
        inputs: Inputs,
        prefix: str,
        data: StepData,
        recompute: bool,
        rope: tuple[Tensor, ...],
        ring: dist.ProcessGroup | None,
    ) -> None:
        super().__init__(inputs, prefix, data, recompute)
        self.head_dim, self.rope, self.ring = inputs.model["head_dim"], rope, ring
        self.q, self.k, self.v = (make_linear(inputs, f"{prefix}.{name}") for name in "qkv")
        self.q_norm, self.k_norm = (Norm(inputs, self.head_dim) if inputs.model["head_norms"] else None for _ in "qk")

    def rotate(self, heads: Tensor, norm: Norm | None, rows: Tensor | None) -> Tensor:
        if norm is not None:
            heads = norm(heads.to(self.dtypes.master)).to(heads.dtype)
        if not self.rope:
            return heads
        cos, sin = self.rope
        if self.data.is_packed:
            cos, sin = (table[self.data.documents["positions"][rows]].unsqueeze(1) for table in self.rope)
        first, second = heads.chunk(2, -1)
        return (heads * cos + torch.cat((-second, first), -1) * sin).to(heads.dtype)

    def core(self, x: Tensor, rows: Tensor | None) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        q, k = self.rotate(q, self.q_norm, rows), self.rotate(k, self.k_norm, rows)
        if self.ring is not None:
            return ring_attention(q, k, v, self.ring).transpose(1, 2).flatten(2)
        if q.is_cuda and q.dtype == torch.float32 and k.shape[1] != q.shape[1]:
            # CUDA's one fused kernel for fp32 takes no grouped heads, and the unfused one holds every score.
            k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        mask = None
        if self.data.is_packed:
            keys = self.data.own
            mask = (keys >= self.data.documents["starts"][rows][:, None, :, None]) & (keys <= keys[:, None])
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=k.shape[1] != q.shape[1]
        )
        return mixed.transpose(1, 2).flatten(2)


class FeedForward(Projected):
    def __init__(self, inputs: Inputs, prefix: str, data: StepData, recompute: bool) -> None:
        super().__init__(inputs, prefix, data, recompute)
        self.gate = make_linear(inputs, f"{prefix}.gate") if inputs.model["family"] == "llama" else None
        self.up = make_linear(inputs, f"{prefix}.up")

    def core(self, x: Tensor, rows: Tensor | None) -> Tensor:
        up: Tensor = self.up(x)
        return F.gelu(up, approximate="tanh") if self.gate is None else F.silu(self.gate(x)) * up


class Block(nn.Module):
    def forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        for segment in self.children():
            x = segment(x, rows)
        return x


class Head(Normed):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.proj = make_linear(inputs, "embed" if inputs.model["tied"] else "head")

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.proj(self.normed(x))
        return logits
