"""What a checked step's modules get and give: samples, recomputed inputs, copies across ranks, and one product."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from isograd.audit.sums import SIGNS, signs_along, spread_over, sums_of_whole
from isograd.pytorch.tensors import local, memory_of
from isograd.record.passes import digest, plain, tensors_in
from isograd.trace.files import Json

_MOST_CALLS = 64  # Of one module in a step.
_MOST_COPIES = 16
_LARGEST_FACTOR = 1 << 24


def _dense(given: Any) -> list[Tensor]:
    found = (local(t) if isinstance(t, DTensor) else plain(t) for _, t in tensors_in(given))
    return [values for values in found if values is not None and values.dim() > 0 and values.numel() > 0]


def fingerprint(given: Any) -> Json | None:
    """Of the tensors that a model or a script is given."""
    if not (tensors := _dense(given)):
        return None
    picked = (spread_over(values.reshape(-1), 1 << 14) for values in tensors)
    whole = digest(b"".join(bytes(memory_of(values)) for values in picked))
    return {"digest": whole, "shapes": [list(values.shape) for values in tensors]}


class Activations:
    def __init__(self, paths: dict[nn.Module, str], number: int, keeps_inputs: bool) -> None:
        """`number` counts the checked steps, so that each takes another product."""
        self._paths, self._keeps_inputs = paths, keeps_inputs
        self._inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self._recomputed: list[tuple[str, Tensor]] = []
        self._copies: dict[str, Json] = {}
        linears = [module for module in paths if type(module) is nn.Linear and "forward" not in vars(module)]
        self._linear = linears[number * 7 % len(linears)] if linears else None
        self._product: Json | None = None
        self.recomputes = False

    def called(self, module: nn.Module, arguments: Any, again: bool) -> None:
        self.recomputes |= again
        first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        if first is None or not self._keeps_inputs or not first.is_floating_point() or module not in self._paths:
            return
        if (values := local(first) if isinstance(first, DTensor) else plain(first)) is None or values.numel() == 0:
            return
        known = self._inputs[module]
        # It may be the input of a call that was not kept.
        if len(known) >= _MOST_CALLS:
            return
        sample = spread_over(values.reshape(-1), 512).to(torch.promote_types(values.dtype, torch.float32), copy=True)
        if not again:
            known.append(sample)
        elif alike := [other for other in known if other.shape == sample.shape]:
            gap = (torch.stack(alike) - sample).norm(dim=1).min() / sample.norm().clamp(min=1e-30)
            self._recomputed.append((self._paths[module], gap))

    def returned(self, module: nn.Module, arguments: Any, output: Tensor) -> None:
        first = arguments[0] if arguments else None
        if isinstance(first, DTensor) and len(self._copies) < _MOST_COPIES and module in self._paths:
            self._note_copy(self._paths[module], first)
        if module is self._linear and self._product is None and isinstance(first, Tensor):
            self._check_product(module, first, output)

    def _note_copy(self, name: str, values: DTensor) -> None:
        mesh = values.device_mesh
        if name not in self._copies and mesh.ndim == 1 and mesh.size() > 1 and values.placements[0].is_replicate():
            group = min(dist.get_process_group_ranks(mesh.get_group()))
            self._copies[name] = {"name": name, "group": group, "sums": sums_of_whole(local(values))}

    def _check_product(self, module: Any, inputs: Tensor, output: Tensor) -> None:
        """A product's signed sum follows from its factors' signed sums."""
        operands = [inputs, module.weight, output, *([] if module.bias is None else [module.bias])]
        if any(type(t) not in (Tensor, nn.Parameter) or plain(t) is None or t.numel() == 0 for t in operands):
            return
        x, weight, y = (values.data.reshape(-1, values.shape[-1]) for values in operands[:3])
        most = max(1, _LARGEST_FACTOR // x.shape[1] >> (4 if x.is_cpu else 0))
        rows, columns = min(len(x), most), min(len(weight), most, max(1, most * x.shape[1] // min(len(x), most)))
        x, weight, y = x[:rows].double(), weight[:columns].double(), y[:rows, :columns].double()
        left, right = signs_along(x.device, 0, 0, rows), signs_along(x.device, 1, 0, columns)
        size = x.square().sum(0).dot(weight.square().sum(0)) + y.square().sum()
        if module.bias is not None:
            y = y - module.bias.data[:columns].to(output.dtype).double()
        error = ((left @ y) * right).sum(1) - ((left @ x) * (right @ weight)).sum(1)
        figures = {"error": error.norm() / SIGNS**0.5, "size": size.sqrt(), "terms": x.shape[1]}
        self._product = {"name": self._paths[module], **figures}

    def json(self) -> Json:
        found: Json = {"copies": list(self._copies.values()), "product": self._product}
        if self._recomputed:
            gaps = torch.stack([gap.to(self._recomputed[0][1].device) for _, gap in self._recomputed]).nan_to_num(0)
            found["recomputed"] = {"name": self._recomputed[int(gaps.argmax())][0], "error": gaps.max()}
        return found
