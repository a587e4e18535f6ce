"""How arrays and work are divided among devices."""

import re
from functools import cached_property
from typing import Any

import jax

from isograd.record_jax.losses import Input
from isograd.record_jax.taps import Leaves, leaves_of, manual_mesh

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\(")


class Cuts:
    """The PartitionSpecs of the arguments of the shard_map that was traced last."""

    def __init__(self) -> None:
        self._known: list[tuple[str, Any, Any]] = []

    def note(self, shards: Any, specs: Any) -> None:
        by_leaf = dict(
            zip(map(id, jax.tree.leaves(shards)), jax.tree.structure(shards).flatten_up_to(specs), strict=True)
        )
        self._known = [(name, leaf, by_leaf[id(leaf)]) for name, leaf in leaves_of(shards).items()]

    def of(self, leaves: Leaves) -> dict[str, Any]:
        """Inside a scan or a jit they are other tracers, and are known by their paths' ends and their shapes."""
        specs = {}
        for name, leaf in leaves.items() if manual_mesh() is not None else ():
            same = [spec for _, known, spec in self._known if known is leaf]
            alike = [
                spec for path, known, spec in self._known if path.endswith(f".{name}") and known.shape == leaf.shape
            ]
            specs[name] = next(iter(same + alike), None)
        return specs


class Call:
    """One call of an executable."""

    def __init__(self, executable: Any, arguments: tuple[Any, ...]) -> None:
        self._executable = executable
        # Before the call, which may be donated the arrays.
        kept = [argument for index, argument in enumerate(arguments) if index in executable.kept_var_idx]
        shardings = executable.in_handler.in_shardings
        self._inputs = [(jax.typeof(own), sharding) for own, sharding in zip(kept, shardings, strict=True)]
        self.own: list[Any] = list(executable._local_devices)
        # By their places in the mesh.
        self.devices: list[Any] = list(shardings[0]._device_assignment) if shardings else self.own

    @cached_property
    def communicates(self) -> bool:
        return any(_COLLECTIVE.search(module.to_string()) for module in self._executable.xla_executable.hlo_modules())

    def rows_of(self, samples: Input) -> dict[Any, slice] | None:
        """Each device's, if the executable was given such an array with its rows divided."""
        for kind, sharding in self._inputs:
            if (kind.shape, kind.dtype) == samples[:2] and sharding.shard_shape(kind.shape)[0] < kind.shape[0]:
                return {device: index[0] for device, index in sharding.devices_indices_map(kind.shape).items()}
        return None
