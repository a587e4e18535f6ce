"""The reference models as plain modules. A module's path is the prefix of its segment."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from isograd.engines.pytorch.inputs import Inputs, Layout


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


class Norm(nn.Module):
    """RMSNorm in a Llama, and else LayerNorm. FSDP may have gathered its weights in another dtype than the stream's."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.epsilon, self.dtypes = inputs.model["norm_epsilon"], inputs.dtypes
        self.weight = nn.Parameter(torch.empty(inputs.model["hidden"]))
        self.bias = None if inputs.model["family"] == "llama" else nn.Parameter(torch.empty(inputs.model["hidden"]))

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
    def __init__(self, inputs: Inputs, masks: Masks) -> None:
        super().__init__()
        dims = inputs.model
        self.masks, self.dtypes = masks, inputs.dtypes
        self.tokens = Table(dims["vocab"], dims["hidden"])
        self.positions = nn.Embedding(dims["positions"], dims["hidden"]) if dims["positions"] else None

    def forward(self, ids: Tensor, rows: Tensor | None) -> Tensor:
        x = self.tokens(ids)
        if self.positions is not None:
            x = x + self.positions.weight[: ids.shape[1]]
        return self.masks.apply(x, "embed", rows).to(self.dtypes.stream)


class Normed(nn.Module):
    """A segment that starts with a norm."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.dtypes = inputs.dtypes
        self.norm = Norm(inputs)
        # Where tensor parallelism begins, once for all projections.
        self.enter = nn.Identity()

    def normed(self, x: Tensor) -> Tensor:
        entered: Tensor = self.enter(self.norm(x))
        return entered.to(self.dtypes.working)


class Residual(Normed):
    """x + out(core(norm(x)))."""

    def __init__(self, inputs: Inputs, prefix: str, masks: Masks, recompute: bool) -> None:
        super().__init__(inputs)
        self.prefix, self.masks, self.recompute = prefix, masks, recompute
        self.out = make_linear(inputs, f"{prefix}.out")

    def core(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def branch(self, x: Tensor, rows: Tensor | None) -> Tensor:
        hidden = self.masks.apply(self.core(self.normed(x)), f"{self.prefix}.hidden", rows)
        return self.masks.apply(self.out(hidden).to(x.dtype), f"{self.prefix}.residual", rows)

    def forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        out: Tensor = checkpoint(self.branch, x, rows, use_reentrant=False) if self.recompute else self.branch(x, rows)
        return x + out


class Attention(Residual):
    def __init__(self, inputs: Inputs, prefix: str, masks: Masks, recompute: bool, rope: tuple[Tensor, ...]) -> None:
        super().__init__(inputs, prefix, masks, recompute)
        self.head_dim, self.rope = inputs.model["head_dim"], rope
        self.q, self.k, self.v = (make_linear(inputs, f"{prefix}.{name}") for name in "qkv")

    def rotate(self, heads: Tensor) -> Tensor:
        if not self.rope:
            return heads
        cos, sin = self.rope
        first, second = heads.chunk(2, -1)
        return (heads * cos + torch.cat((-second, first), -1) * sin).to(heads.dtype)

    def core(self, x: Tensor) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        q, k = self.rotate(q), self.rotate(k)
        if q.is_cuda and q.dtype == torch.float32 and k.shape[1] != q.shape[1]:
            # CUDA's one fused kernel for fp32 takes no grouped heads, and the unfused one holds every score.
            k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], 1) for heads in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] != q.shape[1])
        return mixed.transpose(1, 2).flatten(2)


class FeedForward(Residual):
    def __init__(self, inputs: Inputs, prefix: str, masks: Masks, recompute: bool) -> None:
        super().__init__(inputs, prefix, masks, recompute)
        self.gate = make_linear(inputs, f"{prefix}.gate") if inputs.model["family"] == "llama" else None
        self.up = make_linear(inputs, f"{prefix}.up")

    def core(self, x: Tensor) -> Tensor:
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


def rope_tables(inputs: Inputs, device: torch.device) -> tuple[Tensor, ...]:
    frequencies = torch.tensor(inputs.model["rope_frequencies"], dtype=torch.float64)
    angles = torch.outer(torch.arange(inputs.case["seq_len"], dtype=torch.float64), frequencies).repeat(1, 2)
    gain, master = inputs.model["rope_gain"], inputs.dtypes.master
    return (angles.cos() * gain).to(device, master), (angles.sin() * gain).to(device, master)


class Chunk(nn.Module):
    """A run of segments: the whole model, or a pipeline's part of it. It takes and gives plain tensors.

    Its parameters are on the meta device until it has been split.
    """

    def __init__(self, inputs: Inputs, layout: Layout, segments: list[str], masks: Masks, device: torch.device) -> None:
        super().__init__()
        self.dims, self.dtypes = inputs.model, inputs.dtypes
        self.seq_len = inputs.case["seq_len"]
        self.sequence_mesh: DeviceMesh | None = None
        rope = rope_tables(inputs, device) if self.dims["family"] == "llama" else ()
        with torch.device("meta"):
            self.embed = Embedding(inputs, masks) if "embed" in segments else None
            self.layers = nn.ModuleDict()
            for prefix in (prefix for prefix in segments if prefix.startswith("layers.")):
                _, layer, kind = prefix.split(".")
                if layer not in self.layers:
                    self.layers[layer] = Block()
                options = inputs, prefix, masks, layout.recompute
                segment = Attention(*options, rope) if kind == "attn" else FeedForward(*options)
                self.layers[layer].add_module(kind, segment)
            self.head = Head(inputs) if "head" in segments else None
        self.to(self.dtypes.master)

    def canonical(self, path: str) -> str:
        """A parameter's name in the trace. `path` may be a longer key that holds the parameter's path."""
        head = "embed.weight" if self.dims["tied"] else "head.weight"
        path = path.replace("embed.tokens.weight", "embed.weight").replace("embed.positions.weight", "position.weight")
        return path.replace("head.proj.weight", head)

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtypes.working == torch.bfloat16):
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
