"""The modules of the whole model, or of a pipeline's part of it."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from isograd.engines.pytorch.experts import Mixture, Routing
from isograd.engines.pytorch.groups import Groups
from isograd.engines.pytorch.inputs import Inputs, Layout
from isograd.engines.pytorch.model import Attention, Block, Embedding, FeedForward, Head, StepData


def rope_tables(inputs: Inputs, device: torch.device) -> tuple[Tensor, ...]:
    frequencies = torch.tensor(inputs.model["rope_frequencies"], dtype=torch.float64)
    angles = torch.outer(torch.arange(inputs.case["seq_len"], dtype=torch.float64), frequencies).repeat(1, 2)
    gain, master = inputs.model["rope_gain"], inputs.dtypes.master
    return (angles.cos() * gain).to(device, master), (angles.sin() * gain).to(device, master)


class Chunk(nn.Module):
    """A run of segments: the whole model, or a pipeline's part of it. It takes and gives plain tensors.

    Its parameters are on the meta device until it has been split.
    """

    def __init__(
        self,
        inputs: Inputs,
        layout: Layout,
        segments: list[str],
        data: StepData,
        routing: Routing,
        groups: Groups,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.dims, self.dtypes = inputs.model, inputs.dtypes
        self.seq_len = len(data.own)
        self.sequence_mesh: DeviceMesh | None = None
        rope = rope_tables(inputs, device) if self.dims["family"] == "llama" else ()
        rope = rope if data.is_packed else tuple(table[data.own] for table in rope)
        with torch.device("meta"):
            self.embed = Embedding(inputs, data) if "embed" in segments else None
            self.layers = nn.ModuleDict()
            for prefix in (prefix for prefix in segments if prefix.startswith("layers.")):
                _, layer, kind = prefix.split(".")
                if layer not in self.layers:
                    self.layers[layer] = Block()
                options = inputs, prefix, data, layout.recompute
                if kind == "moe":
                    segment: nn.Module = Mixture(*options, routing, groups.experts)
                else:
                    segment = Attention(*options, rope, groups.context) if kind == "attn" else FeedForward(*options)
                self.layers[layer].add_module(kind, segment)
            self.head = Head(inputs) if "head" in segments else None
        self.to(self.dtypes.master)

    def canonical(self, path: str) -> str:
        """A parameter's name in the trace. `path` may be a longer key that holds the parameter's path."""
        head = "embed.weight" if self.dims["tied"] else "head.weight"
        path = path.replace("embed.tokens.weight", "embed.weight").replace("embed.positions.weight", "position.weight")
        return path.replace("head.proj.weight", head)

    def forward(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        is_mixed = self.dtypes.working != self.dtypes.master
        with torch.autocast(x.device.type, self.dtypes.working if is_mixed else None, enabled=is_mixed):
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
