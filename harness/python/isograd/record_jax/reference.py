"""A reference run, on one device. A step starts from the parallel run's parameters, and takes its gradients."""

import functools
import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils

from isograd.jax.arrays import Host, to_array, to_numpy
from isograd.record_jax.hooks import Function, before_backends, patch
from isograd.record_jax.runs import Pieces, Run
from isograd.record_jax.taps import Leaves, replace
from isograd.runtime.journal import Journal
from isograd.runtime.launch import Launch
from isograd.runtime.script import leave
from isograd.trace.files import read_json
from isograd.trace.safetensors import Array
from isograd.trace.steps import NUDGES, Region, StepReader, StepWriter

_BY_HAND = "Only shard_map's own cuts of the parameters are followed."


def _assemble(reader: StepReader, kind: str, name: str) -> Host | None:
    whole = None
    for region, piece in reader.pieces(kind, name).items():
        assert isinstance(piece, Array)
        values = to_numpy(piece)
        whole = np.zeros(region.shape, values.dtype) if whole is None else whole
        whole[region.slices] = values
    return whole


class ReferenceRun(Run):
    def __init__(self, launch: Launch, journal: Journal, name: str) -> None:
        super().__init__(launch, journal)
        self._name, self._direction = name, {"nudged-up": 1, "nudged-down": -1}.get(name, 0)
        self._folder, self._header = self.trace / "one-process" / name, read_json(self.trace / "trace.json")["script"]
        self._parallel = functools.lru_cache(2)(partial(StepReader, self.trace, ranks=self._header["world_size"]))
        manifest = next(own for own in self._parallel(self.judged.start).manifests if own["pieces"])
        self._chosen = manifest["script"]["chosen"]
        self._wanted = {own["name"]: tuple(own["shape"]) for own in manifest["pieces"] if own["kind"] == "gradient"}
        self._updates = 0  # As the callbacks count them, which each depend on the one before.
        self._is_paired = False
        self._starts: dict[int, dict[str, Host]] = {}  # What apply_updates was given.
        self._writers: dict[int, StepWriter] = {}

    def _nudged(self, values: Host, size: float, seed: str) -> Host:
        if self._direction == 0:
            return values
        signs = 2.0 * np.random.default_rng(zlib.crc32(seed.encode())).integers(0, 2, values.shape, np.int8) - 1
        # Less than a unit of its own type would be rounded away.
        share = self._direction * max(size, float(jnp.finfo(values.dtype).eps))
        return np.asarray(values.astype(np.float64) * (1 + share * signs), values.dtype)

    def _theirs(self, kind: str, name: str, step: int, own: Host) -> Host:
        """The parallel run's, nudged."""
        if step not in self.judged or (kind == "state" and step > self.judged.start):
            return own
        values = _assemble(self._parallel(step - (kind == "state")), kind, name)
        if values is None or values.shape != own.shape:
            found = "nothing" if values is None else f"the shape {list(values.shape)}"
            self.give_up(
                f"the {kind} {name} has {found} in the parallel run, but {list(own.shape)} on one device. {_BY_HAND}"
            )
        if kind == "state":
            return values
        precision = self._header.get("nudge_as", self._header["precision"])
        size = NUDGES[precision if kind == "parameter" else "fp64" if values.dtype == np.float64 else "fp32"]
        return self._nudged(values, size, f"{step}/{kind}/{name}")

    def before_loss(self, parameters: Leaves) -> Leaves:
        names = {name: name for name in self._wanted if name in parameters}
        # Flax NNX differentiates the same arrays under other paths.
        is_renamed = len(names) < len(self._wanted)
        if is_renamed:
            if [leaf.shape for leaf in parameters.values()] != list(self._wanted.values()):
                return {}
            names = dict(zip(parameters, self._wanted, strict=True))
        self._is_paired = True

        def supply(values: list[Host]) -> list[Host]:
            pairs = list(zip(names.values(), values, strict=True))
            if is_renamed and self._updates == 0 and self.judged.start == 0:
                for name, own in pairs:
                    theirs = _assemble(self._parallel(0), "parameter", name)
                    if theirs is None or not np.allclose(
                        own.astype(float), theirs.astype(own.dtype).astype(float), 1e-2, 1e-6
                    ):
                        self.give_up(f"one device starts with other values of {name}. Seed the initialisation.")
            return [self._theirs("parameter", name, self._updates, own) for name, own in pairs]

        return dict(zip(names, replace(supply, [parameters[name] for name in names]), strict=True))

    def before_update(self, gradients: Leaves, parameters: Leaves, state: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        super().before_update(gradients, parameters, state)
        if not self._is_paired:
            self.give_up(
                "on one device, neither jax.grad nor jax.value_and_grad gets the parameters that the parallel run's "
                f"optimizer has, so they cannot be nudged. {_BY_HAND}"
            )
        kinds = {"gradient": gradients, "parameter": parameters, "state": state if self.judged.start else {}}
        keys = [(kind, name) for kind, leaves in kinds.items() for name in leaves]

        def supply(values: list[Host]) -> list[Host]:
            self._updates += 1
            return [self._theirs(*key, self._updates - 1, own) for key, own in zip(keys, values, strict=True)]

        given = dict(zip(keys, replace(supply, [kinds[kind][name] for kind, name in keys]), strict=True))
        gradients, parameters, state = ({name: given[kind, name] for name in leaves} for kind, leaves in kinds.items())
        return gradients, parameters, state

    def before_applying(self, parameters: Leaves, updates: Leaves) -> Leaves:
        def supply(values: list[Host]) -> list[Host]:
            step = self._updates - 1
            given = {
                name: self._theirs("parameter", name, step, own) for name, own in zip(parameters, values, strict=False)
            }
            self._starts |= {step: given} if step in self.judged else {}
            return [*given.values(), values[-1]]

        # With one of the updates, so that it comes after the optimizer's callback.
        given = replace(supply, [*parameters.values(), next(iter(updates.values()))])
        return dict(zip(parameters, given, strict=False))

    def _write_gradient(self, writer: StepWriter, plain: StepReader | None, name: str, own: Host) -> None:
        """The plain run's is written whole, and a nudged one is measured against that."""
        if plain is None:
            writer.add("gradient", name, Region.whole(own.shape), to_array(own))
        elif (right := _assemble(plain, "gradient", name)) is not None and own.size:
            right = right.astype(np.float64).ravel()
            error = own.astype(np.float64).ravel() - right
            summary = {"squares": error @ error, "along": error @ right, "element": np.abs(error).max()}
            writer.add_summary("gradient", name, Region.whole(own.shape), summary)

    def close_step(self, step: int, following: dict[Any, Pieces]) -> None:
        [(device, after)] = following.items()
        kinds, starts = self.seen[step][device].kinds, self._starts.pop(step, {})
        writer = self._writers[step] = StepWriter(self._folder, step, 0, self.launch.flight.progress)
        plain = StepReader(self._folder.with_name("plain"), step, 1) if self._direction else None
        for name, (_, own) in kinds["gradient"].items():
            self._write_gradient(writer, plain, name, own)
        for name, (region, own) in kinds["parameter"].items():
            wide = jnp.promote_types(own.dtype, np.float32)
            update = after[name][1].astype(wide) - starts.get(name, own).astype(wide)
            writer.add("update", name, region, to_array(np.asarray(update)))
        writer.write_values()

    def end(self, steps: int) -> None:
        if self.judged.start > 0:
            StepWriter(self._folder, self.judged.start - 1, 0, self.launch.flight.progress).close({})
        for step, writer in self._writers.items():
            passes = [found for seen in self.seen[step].values() for found in seen.passes]
            writer.close({"script": self.script_keys(passes, self._chosen)})
        self.launch.done(self._name, {"steps": steps, "called": self.steps > 0, "grown": False, "readers": 1})
        leave(0)


def _keep_to_one_device() -> None:
    def choose_devices() -> None:
        jax.config.update("jax_num_cpu_devices", 1)
        jax.config.update("jax_cuda_visible_devices", "0")

    def with_ones(key: str, real: Function, *arguments: Any, **options: Any) -> Any:
        """Scripts often write out the shape of their mesh."""
        shape = arguments[0] if arguments else options.pop(key)
        return real((1,) * len(shape), *arguments[1:], **options)

    before_backends(choose_devices)
    patch(jax.distributed, "initialize", lambda *_, **__: None)
    patch(jax, "make_mesh", partial(with_ones, "axis_sizes"))
    patch(mesh_utils, "create_device_mesh", partial(with_ones, "mesh_shape"))


def start(launch: Launch, journal: Journal, name: str) -> ReferenceRun:
    run = ReferenceRun(launch, journal, name)
    _keep_to_one_device()
    return run
