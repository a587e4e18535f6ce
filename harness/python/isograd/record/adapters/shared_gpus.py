"""With --share-devices, lets a job have more ranks than its host has GPUs: of N GPUs, cuda:I becomes cuda:(I mod N)."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode, _push_mode

from isograd.pytorch.collectives import pose_as_own_host
from isograd.record.adapter import Adapter, Function, Process, patch, patch_group_start


class _Folding(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def _fold(self, device: Any) -> Any:
        if type(device) is int:
            return device % self._count
        if isinstance(device, str | torch.device) and str(device).startswith("cuda:"):
            return torch.device("cuda", int(str(device)[5:]) % self._count)
        return device

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is torch.device:
            return self._fold(function(*arguments, **options))
        if "device" in options:
            options = options | {"device": self._fold(options["device"])}
        if len(arguments) > 1 and getattr(function, "__name__", "") in ("to", "cuda"):
            arguments = (arguments[0], self._fold(arguments[1]), *arguments[2:])
        return function(*arguments, **options)


class SharedGpus(Adapter):
    def _index(self, real: Function, *arguments: Any, **options: Any) -> Any:
        index = real(*arguments, **options)
        return index % self._count if index is not None and index > 0 else index

    def _device_count(self, real: Callable[[], int]) -> int:
        """PyTorch's own code still gets the true number."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith("torch._dynamo.eval_frame"):
            frame = frame.f_back
        if frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return real()
        return max(real(), self._process.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))

    def _start_group(self, real: Function, *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(real).bind(*arguments, **options).arguments.get("world_size", -1)
        if int(os.environ.get("LOCAL_WORLD_SIZE") or max(given, int(os.environ.get("WORLD_SIZE", 1)))) > self._count:
            pose_as_own_host()
            self._process.on_gpu_sharing()
        return real(*arguments, **options)

    def _barrier(self, real: Function, *arguments: Any, **options: Any) -> Any:
        if options.get("device_ids"):
            options["device_ids"] = [index % self._count for index in options["device_ids"]]
        return real(*arguments, **options)

    def prepare(self, process: Process) -> None:
        if not process.shares_gpus or (count := torch.cuda.device_count()) == 0:
            return
        self._process, self._count = process, count
        _push_mode(_Folding(count))
        # Through this, each of their functions reads its device.
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.nn.parallel.distributed):
            patch(module, "_get_device_index", self._index)
        for module in (torch.cuda, torch.accelerator):
            patch(module, "device_count", self._device_count)
        patch_group_start(self._start_group)
        patch(dist, "barrier", self._barrier)
