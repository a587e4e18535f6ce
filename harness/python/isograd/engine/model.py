"""The reference models as plain modules. A module's path is the prefix of its segment."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from isograd.engine.inputs import Inputs, Layout
from isograd.launch import Json


class Masks:
    """Dropout with the exported masks, which are the same in every layout."""

    def __init__(self, rate: float, tp_index: int) -> None:
        self.rate = rate
        self.tp_index = tp_index
        self.kept: dict[str, Tensor] = {}

    def apply(self, x: Tensor, site: str, rows: Tensor | None) -> Tensor:
        if rows is None:
            return x
        kept = self.kept[site][rows]
        if isinstance(x, DTensor):
            kept = distribute_tensor(kept, x.device_mesh, x.placements, src_data_rank=None)
        elif kept.shape != x.shape:
            kept = kept.narrow(-1, self.tp_index * x.shape[-1], x.shape[-1])
        return x * kept / (1 - self.rate)


def make_norm(dims: Json) -> nn.Module:
    return (nn.RMSNorm if dims["family"] == "llama" else nn.LayerNorm)(dims["hidden"], eps=dims["norm_epsilon"])


class Embedding(nn.Module):
    def __init__(self, dims: Json, masks: Masks) -> None:
        super().__init__()
        self.masks = masks
        self.tokens = nn.Embedding(dims["vocab"], dims["hidden"])
        self.positions = nn.Embedding(dims["positions"], dims["hidden"]) if dims["positions"] else None

    def forward(self, ids: Tensor, rows: Tensor | None) -> Tensor:
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions.weight[: ids.shape[1]]
        return self.masks.apply(x, "embed", rows)


class Residual(nn.Module):
    """x + out(core(norm(x)))."""

    def __init__(self, dims: Json, width: int, prefix: str, masks: Masks, recompute: bool) -> None:
        super().__init__()
        self.prefix, self.masks, self.recompute = prefix, masks, recompute
        self.llama = dims["family"] == "llama"
        self.norm = make_norm(dims)
        # Where sequence parallelism gathers the tokens, once for all projections.
        self.enter = nn.Identity()
        self.out = nn.Linear(width, dims["hidden"], bias=not self.llama)

    def core(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def branch(self, x: Tensor, rows: Tensor | None) -> Tensor:
        hidden = self.masks.apply(self.core(self.enter(self.norm(x))), f"{self.prefix}.hidden", rows)
        return self.masks.apply(self.out(hidden).to(x.dtype), f"{self.prefix}.residual", rows)

    def forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        update: Tensor = (
            checkpoint(self.branch, x, rows, use_reentrant=False) if self.recompute else self.branch(x, rows)
        )
        return x + update


class Attention(Residual):
    def __init__(self, dims: Json, prefix: str, masks: Masks, recompute: bool, turns: tuple[Tensor, Tensor]) -> None:
        super().__init__(dims, dims["hidden"], prefix, masks, recompute)
        self.head_dim = dims["hidden"] // dims["heads"]
        self.cos, self.sin = turns
        self.q = nn.Linear(dims["hidden"], dims["hidden"], bias=not self.llama)
        self.k = nn.Linear(dims["hidden"], dims["kv_heads"] * self.head_dim, bias=not self.llama)
        self.v = nn.Linear(dims["hidden"], dims["kv_heads"] * self.head_dim, bias=not self.llama)

    def rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return (heads * self.cos + torch.cat((-second, first), -1) * self.sin).to(heads.dtype)

    def core(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        if self.llama:
            q, k = self.rotate(q), self.rotate(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] != q.shape[1])
        return mixed.transpose(1, 2).flatten(2)


class FeedForward(Residual):
    def __init__(self, dims: Json, prefix: str, masks: Masks, recompute: bool) -> None:
        super().__init__(dims, dims["ffn"], prefix, masks, recompute)
        self.gate = nn.Linear(dims["hidden"], dims["ffn"], bias=False) if self.llama else None
        self.up = nn.Linear(dims["hidden"], dims["ffn"], bias=not self.llama)

    def core(self, x: Tensor) -> Tensor:
        up: Tensor = self.up(x)
        return F.gelu(up, approximate="tanh") if self.gate is None else F.silu(self.gate(x)) * up


class Block(nn.Module):
    def forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        for segment in self.children():
            x = segment(x, rows)
        return x


class Head(nn.Module):
    def __init__(self, dims: Json) -> None:
        super().__init__()
        self.norm = make_norm(dims)
        self.proj = nn.Linear(dims["hidden"], dims["vocab"], bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.proj(self.norm(x))
        return logits


def rope_turns(inputs: Inputs, device: torch.device) -> tuple[Tensor, Tensor]:
    half = inputs.model["hidden"] // inputs.model["heads"] // 2
    frequencies = inputs.model["rope_theta"] ** (torch.arange(half, dtype=torch.float64) / -half)
    angles = torch.outer(torch.arange(inputs.case["seq_len"], dtype=torch.float64), frequencies).repeat(1, 2)
    return angles.cos().to(device, inputs.dtype), angles.sin().to(device, inputs.dtype)


class Chunk(nn.Module):
    """A run of segments: the whole model, or a pipeline's part of it. It takes and gives plain tensors."""

    def __init__(self, inputs: Inputs, layout: Layout, segments: list[str], masks: Masks, device: torch.device) -> None:
        super().__init__()
        dims = self.dims = inputs.model
        self.seq_len = inputs.case["seq_len"]
        self.autocast = inputs.case["precision"] == "bf16"
        self.sequence_mesh: DeviceMesh | None = None
        turns = rope_turns(inputs, device)
        with torch.device("meta"):
            self.embed = Embedding(dims, masks) if "embed" in segments else None
            self.layers = nn.ModuleDict()
            for prefix in (prefix for prefix in segments if prefix.startswith("layers.")):
                _, layer, kind = prefix.split(".")
                if layer not in self.layers:
                    self.layers[layer] = Block()
                options = dims, prefix, masks, layout.recompute
                self.layers[layer].add_module(
                    kind, Attention(*options, turns) if kind == "attn" else FeedForward(*options)
                )
            self.head = Head(dims) if "head" in segments else None
        weights = {
            path: inputs.weights[self.canonical(path)].to(device, inputs.dtype, copy=True)
            for path, _ in self.named_parameters()
        }
        self.load_state_dict(weights, assign=True)
        for path, parameter in self.named_parameters():
            parameter.requires_grad_(inputs.parameters[self.canonical(path)]["trains"])

    def canonical(self, path: str) -> str:
        """A parameter's name in the trace. `path` may be a longer key that holds the parameter's path."""
        head = "embed.weight" if self.dims["tied"] else "head.weight"
        path = path.replace("embed.tokens.weight", "embed.weight").replace("embed.positions.weight", "position.weight")
        return path.replace("head.proj.weight", head)

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
            if self.embed is not None:
                x = self.embed(x, rows)
            elif self.sequence_mesh is not None:
                x = sharded(x, self.sequence_mesh, 1, self.seq_len)
            for block in self.layers.values():
                x = block(x, rows)
            if self.head is not None:
                x = self.head(x)
        return x.to_local() if isinstance(x, DTensor) else x


def sharded(part: Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """The DTensor of which this rank has `part`. Parts may be unequal, so the whole size must be given."""
    whole = torch.empty((*part.shape[:dim], size, *part.shape[dim + 1 :]), device="meta")
    return DTensor.from_local(part, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())
