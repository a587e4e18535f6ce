"""What the parallel run and the reference runs both record: each step's gradients, parameters and samples."""

import threading
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from isograd.jax.arrays import Host, memory_of
from isograd.record_jax.cuts import Call, Cuts
from isograd.record_jax.losses import Input, Loss
from isograd.record_jax.taps import Leaves, manual_mesh, mesh_of, observe, region_of
from isograd.runtime.journal import Journal
from isograd.runtime.launch import Launch
from isograd.runtime.script import wait_to_be_ended
from isograd.trace.files import Json
from isograd.trace.findings import Code
from isograd.trace.steps import Region

Pieces = dict[str, tuple[Region, Host]]

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


class Pass(NamedTuple):
    """One call of a differentiated function, on one device."""

    inputs: list[Input]
    call: Call
    mesh: Any  # If it ran under shard_map or pmap.


@dataclass
class Seen:
    """One device's step."""

    kinds: dict[str, Pieces] = field(default_factory=dict)  # gradient, parameter, state, and applied: the result.
    passes: list[Pass] = field(default_factory=list)


class _Event(NamedTuple):
    tap: Any
    place: int | None
    turn: int  # Of that tap on that device, in this call.
    content: Any


class Run:
    """Its hooks' methods run while JAX traces. The taps that they leave run on XLA's threads, and only queue."""

    def __init__(self, launch: Launch, journal: Journal) -> None:
        self.launch, self.job, self.journal = launch, launch.job, journal
        self.trace = Path(self.job["trace"])
        self.judged = range(self.job["at"], self.job["at"] + self.job["steps"])
        self.is_recording = bool(self.judged)
        self.cuts = Cuts()
        self.has_masks = self.draws_apart = False
        self.mesh: Any = None
        self.model_axes: set[str] = set()
        self.steps = 0  # That have been made.
        self.closed = self.judged.start  # The first judged step whose end is not known yet.
        self.seen: dict[int, dict[Any, Seen]] = defaultdict(lambda: defaultdict(Seen))
        self._dtypes: set[str] = set()
        self._shapes: Json | None = None
        self._lock = threading.Lock()
        self._events: list[_Event] = []
        self._turns: Counter[tuple[Any, int | None]] = Counter()
        self._copies: dict[tuple[Any, ...], Host] = {}

    def close_step(self, step: int, following: dict[Any, Pieces]) -> None:
        """Takes a judged step's tensors, and each device's parameters after it."""
        raise NotImplementedError

    def end(self, steps: int) -> None:
        """Of the recording, after so many steps."""
        raise NotImplementedError

    def give_up(self, why: str) -> NoReturn:
        self.launch.done("stop", Code.NOT_COMPARABLE.finding("error", why))
        wait_to_be_ended(self.launch)

    def before_loss(self, parameters: Leaves) -> Leaves:
        """These three return the leaves that are to be replaced."""
        return {}

    def before_update(self, gradients: Leaves, parameters: Leaves, state: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        shapes = {name: leaf.shape for name, leaf in gradients.items()}
        if self._shapes not in (None, shapes):
            self.give_up("the script has several optimizers, and only one is followed. Join them with optax.partition.")
        self._shapes, self.mesh = shapes, mesh_of([*gradients.values(), *parameters.values()])
        self.journal.is_training = True
        self._tap("update", gradient=gradients, parameter=parameters, state=state if self.judged.start else {})
        return {}, {}, {}

    def before_applying(self, parameters: Leaves, updates: Leaves) -> Leaves:
        return {}

    def after_applying(self, parameters: Leaves, results: Leaves) -> None:
        self._tap("apply", parameter=parameters, applied=results)

    def after_loss(self, loss: Loss) -> None:
        mesh = self._manual_mesh()
        self._dtypes |= loss.dtypes
        self.draws_apart |= loss.draws and mesh is not None and mesh.size > 1
        self.model_axes |= loss.divides_along

        def digest(place: int | None, values: list[Host]) -> Any:
            return [Input.of(own) for own in values], mesh

        observe(partial(self._queue, ("loss", object()), digest), loss.inputs)

    def _manual_mesh(self) -> Any:
        if (mesh := manual_mesh()) is not None and len(mesh.manual_axes) < len(mesh.axis_names):
            self.give_up("it trains inside a shard_map over only some of the mesh's axes, where JAX has no callbacks.")
        return mesh

    def _tap(self, tap: str, **kinds: Leaves) -> None:
        mesh, keys = self._manual_mesh(), [(kind, name) for kind, leaves in kinds.items() for name in leaves]
        specs = self.cuts.of(kinds["parameter"] or kinds["gradient"]) | self.cuts.of(kinds.get("state", {}))
        self.model_axes |= {axis for spec in specs.values() for axis in jax.tree.leaves(tuple(spec or ()))}
        self._dtypes |= {str(leaf.dtype) for leaf in kinds.get("gradient", {}).values()}

        def cut(place: int | None, values: list[Host]) -> dict[str, Pieces]:
            found: dict[str, Pieces] = defaultdict(dict)
            for (kind, name), own in zip(keys, values, strict=True):
                # Equal copies share their memory.
                own = self._copies.setdefault((name, own.shape, own.dtype, zlib.crc32(memory_of(own))), own)
                found[kind][name] = region_of(own.shape, specs.get(name), mesh, place), own
            return found

        observe(partial(self._queue, tap, cut), [kinds[kind][name] for kind, name in keys])

    def _queue(self, tap: Any, read: Any, place: int | None, values: list[Host]) -> None:
        with self._lock:
            self.launch.flight.progress()
            turn, self._turns[tap, place] = self._turns[tap, place], self._turns[tap, place] + 1
            # One call may scan over all steps, and apply_updates may be called a call later than update.
            is_near = self.judged.start <= self.steps + turn <= self.judged.stop + 1
            if self.is_recording and (is_near or tap not in ("update", "apply")):
                self._events.append(_Event(tap, place, turn, read(place, values)))

    def before_call(self, executable: Any, arguments: tuple[Any, ...]) -> None:
        self._call = Call(executable, arguments)

    def after_call(self) -> None:
        events, turns, call = self._events, self._turns, self._call
        self._events, self._turns, self._copies = [], Counter(), {}
        made = max((count for (tap, _), count in turns.items() if tap == "update"), default=0)
        for tap, place, turn, content in events:
            # Callbacks are unordered, but every step of a scan calls each tap equally often.
            step = self.steps + turn * made // turns[tap, place] - (tap == "apply" and made == 0)
            for device in call.own if place is None else [call.devices[place]]:
                if not self.judged.start <= step <= self.judged.stop:
                    continue
                if tap in ("update", "apply"):
                    self.seen[step][device].kinds = content | self.seen[step][device].kinds
                else:
                    self.seen[step][device].passes.append(Pass(content[0], call, content[1]))
        self.steps += made
        self.launch.flight.reach(self.steps - 1)
        while self.is_recording and self._close(self.closed + 1, "parameter"):
            if self.closed == self.judged.stop:
                self._end()
        if self.is_recording and self.steps > self.closed + 2:
            self.give_up("Optax is never given the parameters. Pass them to update(), or use optax.apply_updates.")

    def _close(self, step: int, kind: str) -> bool:
        """Closes the open step, if that kind of that step gives its end."""
        if not (following := {own: seen.kinds[kind] for own, seen in self.seen[step].items() if kind in seen.kinds}):
            return False
        self.close_step(self.closed, following)
        for seen in self.seen[self.closed].values():
            seen.kinds = {}
        self.closed += 1
        return True

    def _end(self) -> None:
        self.is_recording = False
        self.end(self.closed if self.closed > self.judged.start else min(self.steps, self.closed))

    def finish(self) -> None:
        """At the script's end."""
        if self.is_recording:
            self._close(self.closed, "applied")
            self._end()

    def precision(self) -> str:
        coarsest = next((name for dtype, name in _PRECISIONS.items() if dtype in self._dtypes), "fp32")
        is_exact = jax.config.jax_default_matmul_precision in ("highest", "float32")
        return "tf32" if coarsest == "fp32" and jax.default_backend() != "cpu" and not is_exact else coarsest

    def script_keys(self, passes: list[Pass], chosen: list[int], rows: list[slice] | None = None) -> Json:
        """A manifest's, for a device that has those rows of each pass."""
        listed = [
            {
                "inputs": [
                    {"name": f"input {index}", "views": [found.inputs[index].rows[own]]}
                    for index in chosen
                    if index < len(found.inputs)
                ]
            }
            for found, own in zip(passes, rows or [np.s_[:]] * len(passes), strict=True)
        ]
        is_off = self.has_masks and "dropout" in self.job["without"]
        return {"passes": listed, "chosen": chosen, "random": self.draws_apart, "dropout": is_off}
