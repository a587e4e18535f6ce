"""What the recorder asks about a framework, and the tools for answering. adapters/ has a subclass for each."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.device_mesh
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd.record.holders import Holder, Part
from isograd.runtime.attach import when_imported
from isograd.runtime.journal import Journal

Function = Callable[..., Any]


def patch(owner: Any, name: str, replacement: Function) -> None:
    """Replaces a function or a method. `replacement` gets the real one, and then the call's arguments."""
    real = getattr(owner, name)
    # The compiler must not trace the replacement, but may go on with what it calls.
    skipped = torch.compiler.disable(functools.partial(replacement, real), recursive=False)
    setattr(owner, name, functools.wraps(real)(skipped))


def patch_group_start(replacement: Function) -> None:
    """Replaces init_process_group, under each name that PyTorch has for it."""
    patch(dist.distributed_c10d, "init_process_group", replacement)
    for module in (dist, dist.device_mesh):
        setattr(module, "init_process_group", dist.distributed_c10d.init_process_group)  # noqa: B010


@functools.cache
def _modules_of(kind: type) -> tuple[str, ...]:
    return tuple(base.__module__ for base in kind.__mro__)


def is_from(owner: object, source: str) -> bool:
    """Whether its class, or a base, is defined in that package or module, which need not be imported for this."""
    return any(name.startswith(source) for name in _modules_of(type(owner)))  # type: ignore[arg-type]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def parameters_of(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


@dataclass
class Parallelism:
    degrees: dict[str, int]  # By layout key.
    data_axes: int = 0  # How many of a parameter's mesh axes are data-parallel. The next is tensor-parallel.
    is_complete: bool = False  # The framework has told them all, so its meshes need not be read.
    peers: set[int] = field(default_factory=set)  # Further ranks that work on the same samples.


class Split(NamedTuple):
    """A plain parameter of which the group's ranks hold consecutive parts."""

    parameter: Tensor
    dim: int
    group: Any
    is_even: bool = False  # If so, the other ranks need not be asked for their sizes.
    blocks: int = 1  # The dim joins so many equal blocks, such as a gate and an up projection, and each is cut.


@dataclass
class Process:
    """What a script is about to run in."""

    journal: Journal
    scratch: Path
    gpus: int  # That a script on a machine with none is told of, if it counts them.
    claims_gpus: bool  # Whether it is told that there are any, if it asks.
    on_gpu_question: Callable[[], None]
    on_gpu_use: Callable[[], None]
    give_up: Callable[[str], NoReturn] | None  # Only in a reference run: ends it with no verdict, for that reason.
    ranks: int = 1  # Of a reference run.
    judged_ranks: int = 0  # In a reference run, those of the parallel run.
    gpu_only: tuple[str, ...] = ()  # Every adapter's.
    shares_gpus: bool = False  # Whether it may have more ranks than the host has GPUs.
    on_gpu_sharing: Callable[[], None] = lambda: None
    without: tuple[str, ...] = ()  # What is switched off in all runs.
    on_compression: Callable[[str], None] = lambda _: None  # Gets the name of a hook that may compress gradients.


class Adapter:
    """Every adapter is asked about every script, so it must not import a framework that may be absent."""

    wrapped_attribute = ""  # Where the framework's wrapper keeps the module that it wraps.
    gpu_only: tuple[str, ...] = ()  # The framework's modules that have no path for CPUs, by how their names begin.
    own_backward: tuple[str, str] | None = None  # A module and its function, which calls autograd's engine directly.

    def stand_in(self, process: Process) -> None:
        """On a machine with no GPU, lets the CPU do what the framework would ask of one."""

    def prepare(self, process: Process) -> None:
        """Changes what the script finds around it, before any hook is in place."""

    def install(self, hooks: Any) -> None:
        """Patches the framework before the script starts. `hooks` is the `Hooks` that the patches report to."""

    def attach(self, hooks: Any, owner: Any) -> None:
        """Patches a model or an optimizer. It is called once for each, at the first forward pass that knows of it."""

    def ignores_forward(self, depth: int) -> bool:
        """Whether the module that is now called, inside `depth` others, runs for the framework's own purposes."""
        return False

    def skips(self, optimizer: Optimizer) -> bool:
        """Whether this call of the optimizer's step() changes nothing."""
        return False

    def delegates(self, optimizer: Optimizer) -> bool:
        """Whether step() calls another optimizer's, whose gradients are then recorded instead."""
        return False

    def wraps(self, module: nn.Module, child: str) -> bool:
        """Whether the module only wraps that child, whose name is then left out of parameters' names."""
        return child == self.wrapped_attribute

    def children(self, module: nn.Module) -> list[tuple[str, nn.Module]] | None:
        """With the names that they have in one process, where a stage counts its own from 0 or regroups them."""
        return None

    def parameter_name(self, parameter: Tensor, name: str) -> str | None:
        """The name that it has in one process, where that is another."""
        return None

    def is_later_stage(self, module: nn.Module) -> bool:
        """Whether the model computes on an earlier stage's output, though its arguments are data."""
        return False

    def stand_ins(self, module: nn.Module) -> dict[int, Tensor]:
        """The trained parameters, by the id of each copy that the module may have in a parameter's place."""
        return {}

    def flattened(self, module: nn.Module, paths: dict[nn.Module, str]) -> list[Holder]:
        """Holders with their parts, where the module keeps its own or its children's parameters in a flat one."""
        return []

    def sources(self, module: nn.Module, models: Any) -> Iterable[tuple[Tensor, list[Part]]]:
        """The gathered tensors that get a rank's own gradients in place of the module's shards, with their parts."""
        return ()

    def compression(self, module: nn.Module) -> str | None:
        """The name of the module's hook that may compress gradients."""
        return None

    def replaces(self, parameter: Tensor) -> bool:
        """Whether `flattened` stands in for it."""
        return False

    def splits(self, module: nn.Module) -> Iterable[Split]:
        """Its plain parameters that are parts of larger ones, as with isograd.split."""
        return ()

    def gathers_late(self, module: nn.Module) -> bool:
        """Whether its parameters get the optimizer's last update only when forward needs them."""
        return False

    def averages(self, objects: list[Any]) -> Iterable[tuple[str, list[Tensor]]]:
        """Moving averages that are no modules: each one's name, and its tensors in the optimizer's order."""
        return ()

    def hides(self, parameter: Tensor) -> bool:
        """Whether the parameter is still trained after its module has ceased to list it."""
        return False

    def holder_type(self, model: nn.Module) -> type[Holder] | None:
        """Set where the framework keeps the model's weights, gradients and optimizer in buffers of its own."""
        return None

    def reduces_every_pass(self, model: nn.Module) -> bool:
        """Whether reducing after each micro-batch is by design, and so no excess traffic."""
        return False

    def describe(self, module: nn.Module, parallelism: Parallelism) -> None:
        """Adds the degrees that the module shows."""

    def before_overwrite(self, module: nn.Module) -> None:
        """Drops copies of parameters, which the one-process run is about to overwrite."""


def patch_backward(adapters: Iterable[Adapter | type[Adapter]], replacement: Function) -> None:
    patch(torch.autograd, "backward", replacement)
    for module, name in filter(None, (adapter.own_backward for adapter in adapters)):
        when_imported(module, functools.partial(patch, name=name, replacement=replacement))
