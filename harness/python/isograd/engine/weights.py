"""Gives a chunk that was split on the meta device its values. A rank reads only the blocks that it keeps."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from isograd.engine.inputs import Inputs
from isograd.engine.model import Chunk
from isograd.pieces import local, region_of


def _read(inputs: Inputs, name: str, blank: nn.Parameter, device: torch.device) -> nn.Parameter:
    values = torch.empty(local(blank).shape, dtype=blank.dtype, device=device)
    inputs.read_weights(name, region_of(blank), values)
    if isinstance(blank, DTensor):
        values = DTensor.from_local(
            values, blank.device_mesh, blank.placements, shape=blank.shape, stride=blank.stride()
        )
    return nn.Parameter(values, blank.requires_grad)


def load_weights(chunk: Chunk, inputs: Inputs, device: torch.device) -> None:
    loaded = {blank: _read(inputs, chunk.canonical(path), blank, device) for path, blank in chunk.named_parameters()}
    # Both names of a tied weight get one parameter.
    named = {path: loaded[blank] for path, blank in chunk.named_parameters(remove_duplicate=False)}
    chunk.load_state_dict(named, assign=True)
