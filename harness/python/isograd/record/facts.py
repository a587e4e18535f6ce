"""What a script's run turns out to be: its device, backend, precision and layout."""

import os
from collections.abc import Iterable
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isograd.pytorch.tensors import PRECISIONS, spec_of
from isograd.record.adapter import Parallelism
from isograd.record.models import Models
from isograd.trace.files import Json
from isograd.trace.steps import Call


@cache
def _cpu_rounds(operation: str, setting: str) -> bool:
    """The setting only permits oneDNN to round, and most CPUs have no use for that. So this tries it."""
    values = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32, device="cpu")
    identity = torch.eye(64, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        if operation == "matmul":
            return not torch.equal(values @ identity, values)
        images = values.view(4, 64, 4, 4)
        return not torch.equal(torch.conv2d(images, identity.view(64, 64, 1, 1)), images)


def hidden_precisions(device_type: str, modules: Iterable[nn.Module]) -> set[str]:
    """The precisions that fp32 products use, though no tensor's dtype shows them."""
    # The older settings set `fp32_precision` too, and reading them raises once a script has used the newer one.
    kinds = {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    used = {"matmul"} | {name for module in modules for name, kind in kinds.items() if isinstance(module, kind)}
    if device_type == "cuda":
        owners = {name: torch.backends.cuda if name == "matmul" else torch.backends.cudnn for name in used}
        settings = {getattr(owner, name).fp32_precision for name, owner in owners.items()}
        permitted = "tf32" in settings and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return {"tf32"} if permitted and torch.cuda.is_tf32_supported() else set()
    allowed = {name: getattr(torch.backends.mkldnn, name).fp32_precision for name in used}
    return {setting for name, setting in allowed.items() if setting in ("bf16", "tf32") and _cpu_rounds(name, setting)}


class Facts:
    def __init__(self, models: Models) -> None:
        self._models = models
        self.device = torch.device("cpu")
        self.precisions: set[str | None] = set()
        self.degrees: dict[str, int] = {}
        self.peers: set[int] = set()  # The ranks with which this one splits its computation.
        self._backend = self._layout = "unknown"
        self.compression: str | None = None  # A communication hook.
        self.communicates = False  # Whether it has reduced or sent anything much in a step.
        self.stands_in = False  # The CPU does, for a GPU that the script names.
        self.shares_gpu = False

    def note_models(self) -> None:
        models = self._models
        found, self.peers = Parallelism({"tp": len(models.split_peers)}), set(models.split_peers)
        for module in models.paths:
            for adapter in models.adapters:
                adapter.describe(module, found)
        self.peers |= found.peers
        for parameter in models.parameters():
            self.device = parameter.device
            self.precisions.add(PRECISIONS.get(parameter.dtype))
            spec = None if found.is_complete else spec_of(parameter)
            if spec is not None and (mesh := spec.mesh).ndim > found.data_axes:
                found.degrees["tp"] = mesh.size(mesh.ndim - 1)
                self.peers.update(dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1)))
        self.degrees = {name: degree for name, degree in found.degrees.items() if degree > 1}
        self._layout = ",".join(f"{name}={degree}" for name, degree in sorted(self.degrees.items())) or "custom"
        if dist.is_initialized():
            possible = ("nccl", "gloo", "mpi") if self.device.type == "cuda" else ("gloo", "mpi")
            self._backend = next((name for name in possible if name in str(dist.get_backend())), "other")

    def note_call(self, call: Call) -> None:
        # A loss or a count that is summed for a log is no sign of parallel training.
        self.communicates |= call.bytes > 16 and call.operation != "broadcast"
        if call.operation in ("all_reduce", "reduce_scatter") and call.precision in ("bf16", "fp16"):
            self.precisions.add(call.precision)

    def note_output(self, output: Tensor) -> None:
        self.precisions.add(PRECISIONS.get(output.dtype))
        if torch.is_autocast_enabled(output.device.type):
            self.precisions.add(PRECISIONS.get(torch.get_autocast_dtype(output.device.type)))

    def note_settings(self) -> None:
        """Call it before each pass, forward and backward, since a script may change PyTorch's settings at any time."""
        if any(parameter.dtype == torch.float32 for parameter in self._models.parameters()):
            self.precisions |= hidden_precisions(self.device.type, self._models.paths)

    def json(self) -> Json:
        coarsest = next((name for name in ("bf16", "fp16", "tf32", "fp32", "fp64") if name in self.precisions), "fp32")
        return {
            "stands_in": self.stands_in,
            "shares_gpu": self.shares_gpu,
            "compression": self.compression,
            "communicates": self.communicates,
            "layout": self._layout,
            "device": self.device.type,
            "backend": self._backend,
            "precision": coarsest,
        }
