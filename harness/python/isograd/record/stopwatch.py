"""Times a script's steps while nothing is recorded. A step ends with the first optimizer step after a backward pass."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from isograd.pytorch.collectives import not_compiled
from isograd.pytorch.meter import Meter
from isograd.pytorch.tensors import device_keys, local
from isograd.record.adapter import Function, parameters_of, patch_backward
from isograd.record.adapters import ADAPTERS
from isograd.runtime.launch import Launch
from isograd.trace.files import Json
from isograd.trace.steps import write_timed_pass


def _resident_memory() -> Json | None:
    """Of this process, now and at its peak since the last call."""
    try:
        lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return {key: 1024 * int(lines[name].split()[0]) for key, name in (("live_bytes", "VmRSS"), ("peak_bytes", "VmHWM"))}


def _held_by(optimizer: Optimizer) -> Json:
    parameters = parameters_of(optimizer.param_groups)
    states = [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    kinds: Json = {"parameter": parameters, "gradient": [p.grad for p in parameters], "optimizer": states}
    return {
        f"{kind}_bytes": sum(local(t).nbytes for t in tensors if isinstance(t, torch.Tensor) and not t.is_sparse)
        for kind, tensors in kinds.items()
    }


class Stopwatch:
    def __init__(self, launch: Launch, on_end: Callable[[], None]) -> None:
        self._launch, self._on_end = launch, on_end
        self._steps: list[Json] = []
        self._meter: Meter | None = None
        self._is_running = self._has_backward = False

    def start(self) -> None:
        """The time until the next step's end is not counted."""
        self._is_running = True
        patch_backward(ADAPTERS, self._backward)
        register_optimizer_step_post_hook(self._after_step)

    def _backward(self, real: Function, *arguments: Any, **options: Any) -> Any:
        self._has_backward = True
        return real(*arguments, **options)

    @not_compiled
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not (self._is_running and self._has_backward):
            return
        self._has_backward = False
        device = next((p.device for p in parameters_of(optimizer.param_groups) if p.is_cuda), torch.device("cpu"))
        if self._meter is not None:
            self._meter.pause()
        resident = _resident_memory()
        if self._meter is not None:
            timing, memory = self._meter.timing(), self._meter.memory({}) or resident
            self._steps.append(
                device_keys(device) | {"timing": timing, "memory": memory and memory | _held_by(optimizer)}
            )
        self._launch.flight.progress()
        if len(self._steps) == self._launch.job["timed_steps"]:
            self.stop()
            self._on_end()
        self._meter = self._meter or Meter(device, "")
        self._meter.begin_step()

    def stop(self) -> None:
        """Also at the script's end, with the steps that there were."""
        if self._is_running:
            self._is_running = False
            write_timed_pass(Path(self._launch.job["trace"]), self._launch.rank, self._steps, None)
            self._launch.done(f"timed-{self._launch.rank}", {"steps": len(self._steps)})
