"""On a machine with no GPU, gives the CPU and Gloo to a script that names CUDA and NCCL outright.

A script that asks whether there is a GPU is first told that there is none, so that it gets its own path for CPUs.
"""

import contextlib
import os
import sys
import time
import traceback
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

from isograd.record.adapter import Adapter, Function, Process, patch, patch_group_start
from isograd.runtime.flight import is_users

_CPU = torch.device("cpu")
_ZEROS = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_NOTHINGS = ("synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")


def _is_gpu(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _are_split_by_heads(tensors: Any) -> bool:
    """Or by samples, or not at all: then each rank's attention needs nothing of another's."""
    if len(tensors) < 3 or not all(isinstance(t, DTensor) and t.placements == tensors[0].placements for t in tensors):
        return False
    return all(cut.is_replicate() or cut.is_shard(0) or cut.is_shard(1) for cut in tensors[0].placements)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if _is_gpu(options.get("device")):
            options = options | {"device": _CPU}
        if options.get("pin_memory"):
            options = options | {"pin_memory": False}
        if getattr(function, "__name__", "") == "scaled_dot_product_attention" and _are_split_by_heads(arguments[:3]):
            # DTensor knows how to shard a GPU's attention kernels, but not the CPU's.
            result = function(*(part.to_local() for part in arguments[:3]), *arguments[3:], **options)
            return DTensor.from_local(result, arguments[0].device_mesh, arguments[0].placements)
        return function(*arguments, **options)


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._at = 0.0

    def record(self, *_: Any) -> None:
        self._at = time.perf_counter()

    def synchronize(self, *_: Any) -> None:
        """The CPU's work is done when it returns."""

    wait = synchronize

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._at - self._at)


class _Stream:
    current: ClassVar[list["_Stream"]] = []

    def synchronize(self, *_: Any) -> None:
        """The CPU does all work at once, and in order."""

    wait_stream = wait_event = synchronize

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event

    def __enter__(self) -> None:
        self.current.append(self)

    def __exit__(self, *_: object) -> None:
        self.current.pop()


def _caller() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == __file__ or frame.f_globals.get("__name__", "").startswith("torch._dynamo"):
        frame = frame.f_back
    return frame


class NoGpu(Adapter):
    _is_used = False

    def _use(self) -> None:
        """Only from here on does every call pay for the look at its device."""
        if self._is_used:
            return
        self._is_used = True
        self._process.on_gpu_use()
        # Beneath the modes that the script has entered, and will leave.
        entered = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for mode in [_OnCpu(), *reversed(entered)]:
            _push_mode(mode)

    def _device(self, device: Any) -> Any:
        if not _is_gpu(device):
            return device
        self._use()
        return "cpu"

    def _takes_device(self, position: int, *names: str) -> Function:
        def call(real: Function, *arguments: Any, **options: Any) -> Any:
            given = [self._device(item) if index == position else item for index, item in enumerate(arguments)]
            return real(
                *given, **{name: self._device(item) if name in names else item for name, item in options.items()}
            )

        return call

    def _is_needed(self, on_import: bool = True) -> bool:
        """By a framework's module that has no path for CPUs."""
        frame = _caller()
        if not frame.f_globals.get("__name__", "").startswith(self._process.gpu_only):
            return False
        files = (outer.f_code.co_filename for outer, _ in traceback.walk_stack(frame))
        if not on_import and any("importlib._bootstrap" in file for file in files):
            return False
        self._use()
        return True

    def _answer(self, owner: Any, name: str, answer: Any, uses: bool = False) -> None:
        self._work_out(owner, name, lambda *_, **__: answer, uses)

    def _work_out(self, owner: Any, name: str, answer: Function, uses: bool = False) -> None:
        """PyTorch's own code and other libraries still learn that there is no GPU."""

        def call(real: Function, *arguments: Any, **options: Any) -> Any:
            if not (self._is_needed() or is_users(_caller().f_code.co_filename)):
                return real(*arguments, **options)
            if uses:
                self._use()
            return answer(*arguments, **options)

        patch(owner, name, call)

    def _is_available(self, real: Function) -> bool:
        if not is_users(_caller().f_code.co_filename):
            # While it is imported, a framework only asks in order to load kernels.
            return self._is_needed(on_import=False) or bool(real())
        self._use() if self._process.claims_gpus else self._process.on_gpu_question()
        return self._process.claims_gpus

    def _seed(self, real: Function, seed: int) -> None:
        """A script's own call is left idle, since it would also change what the script draws on the CPU."""
        (torch.default_generator.manual_seed if self._is_needed() else real)(seed)

    def _start_group(self, real: Function, backend: Any = None, *arguments: Any, **options: Any) -> Any:
        if "nccl" in str(backend) and "gloo" not in str(backend):
            self._use()
        if "nccl" in str(backend):
            backend = "gloo"
        return real(backend, *arguments, **{name: item for name, item in options.items() if name != "device_id"})

    def _new_group(self, real: Function, *arguments: Any, **options: Any) -> Any:
        return real(*arguments, **(options | ({"backend": "gloo"} if "nccl" in str(options.get("backend")) else {})))

    def _wrap(
        self,
        real: Function,
        wrapper: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if any(map(_is_gpu, device_ids or ())):
            self._use()
        real(wrapper, module, None, None, *more, **options)

    def _shard(self, real: Function, *arguments: Any, **options: Any) -> None:
        self._device(options.get("device_id", 0))
        real(*arguments, **(options | {"device_id": _CPU}))

    def _autocast(
        self, real: Function, context: Any, device_type: str, dtype: Any = None, *more: Any, **options: Any
    ) -> None:
        if self._is_used and device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        real(context, device_type, dtype, *more, **options)

    def _scaler(self, real: Function, scaler: Any, device: str = "cuda", *more: Any, **options: Any) -> None:
        real(scaler, "cpu" if self._is_used else device, *more, **options)

    def _to(self, real: Function) -> Function:
        def to(owner: Any, *arguments: Any, **options: Any) -> Any:
            if arguments and _is_gpu(arguments[0]):
                arguments = (self._device(arguments[0]), *arguments[1:])
            if _is_gpu(options.get("device")):
                options["device"] = self._device(options["device"])
            return real(owner, *arguments, **options)

        return to

    def _cuda(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        self._use()
        return tensor

    def stand_in(self, process: Process) -> None:
        self._process = process
        patch_group_start(self._start_group)
        patch(dist, "new_group", self._new_group)
        patch(dist.device_mesh.DeviceMesh, "__init__", self._takes_device(1, "device_type"))
        patch(nn.parallel.DistributedDataParallel, "__init__", self._wrap)
        patch(FullyShardedDataParallel, "__init__", self._shard)
        patch(torch.amp.autocast_mode.autocast, "__init__", self._autocast)
        patch(torch.amp.GradScaler, "__init__", self._scaler)
        patch(torch, "load", self._takes_device(1, "map_location"))
        for owner in (Tensor, nn.Module):
            setattr(owner, "to", self._to(owner.to))  # noqa: B010
        setattr(Tensor, "cuda", lambda tensor, *given, **options: self._cuda(tensor))  # noqa: B010
        setattr(Tensor, "pin_memory", lambda tensor, *given, **options: tensor)  # noqa: B010
        for name in _ZEROS + _NOTHINGS:
            self._answer(torch.cuda, name, 0 if name in _ZEROS else None)
        for module, name in [(torch.cuda, "set_device"), (torch.accelerator, "set_device_index")]:
            self._answer(module, name, None, uses=True)
        for module in (torch.cuda, torch.accelerator):
            self._answer(module, "device_count", max(process.gpus, int(os.environ.get("LOCAL_WORLD_SIZE", 0))))
            patch(module, "is_available", self._is_available)
        self._answer(torch.accelerator, "device_index", contextlib.nullcontext())
        self._answer(torch.accelerator, "current_accelerator", torch.device("cuda"), uses=True)
        self._answer(torch.accelerator, "synchronize", None)
        self._answer(torch.cuda, "is_bf16_supported", True)
        self._answer(torch.cuda, "is_current_stream_capturing", False)
        self._answer(torch.cuda, "get_device_name", "CPU")
        self._answer(torch.cuda, "default_stream", default := _Stream())
        self._work_out(torch.cuda, "current_stream", lambda *_, **__: [default, *_Stream.current][-1])
        self._work_out(torch.cuda, "stream", lambda stream: stream or contextlib.nullcontext())
        self._work_out(torch.cuda.Stream, "__new__", lambda *_, **__: _Stream(), uses=True)
        self._work_out(torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state())
        self._work_out(torch.cuda, "set_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
        patch(torch.cuda, "manual_seed", self._seed)
        setattr(Tensor, "record_stream", lambda tensor, stream: None)  # noqa: B010
        setattr(torch.cuda, "Event", _Event)  # noqa: B010
        # Accelerate would otherwise let each rank train alone.
        os.environ["ACCELERATE_USE_CPU"] = "true"
