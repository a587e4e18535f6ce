"""This process's part of the training of one case. A step is load, compute_gradients, then update.

Every process goes through the whole schedule, and skips what is on other processes' devices.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from isograd.engines.inputs import IGNORED
from isograd.engines.jax.chunk import Chunk
from isograd.engines.jax.inputs import Inputs
from isograd.engines.jax.links import move
from isograd.engines.jax.meter import Meter, bytes_by_device
from isograd.engines.jax.optimizer import Optimizer
from isograd.engines.jax.stage import GRADIENT, ROWS, Arrays, Stage
from isograd.jax.arrays import Host
from isograd.trace.files import Json

TIED = "embed.weight"


@dataclass
class Held:
    """What this process has of a stage."""

    optimizer: Optimizer
    weights: Arrays = field(default_factory=dict)
    gradients: Arrays = field(default_factory=dict)
    state: Any = None
    batches: list[Arrays] = field(default_factory=list)  # One for each pass.
    squares: Any = None  # Of all stages' gradients.


def _mesh_and_rows(inputs: Inputs, devices: list[Any]) -> tuple[Host, list[list[list[int]]]]:
    """The devices by stage, and each replica's rows for each pass."""
    layout = inputs.layout
    grid = np.array(devices)[layout.ranks].reshape(layout.degrees).squeeze(layout.axes.index("cp"))
    if inputs.fault != "dp-ignored":
        return grid, layout.rows
    passes = len(layout.rows[0])
    ends = [inputs.case["batch"] * index // passes for index in range(passes + 1)]
    return grid[:, :1, :1], [[list(pair) for pair in itertools.pairwise(ends)]]


def _events(tasks: list[Json], chunks: int) -> list[tuple[str, int, int, int | None]]:
    """Each task, and later the move of its result to the chunk that is last in the tuple."""
    timed: list[tuple[float, bool, tuple[str, int, int, int | None]]] = []
    for task in tasks:
        key = task["phase"], task["chunk"], task["microbatch"]
        timed.append((task["start"], True, (*key, None)))
        if 0 <= (neighbour := task["chunk"] + (1 if task["phase"] == "forward" else -1)) < chunks:
            timed.append((task["end"], False, (*key, neighbour)))
    return [event for *_, event in sorted(timed, key=lambda entry: entry[:2])]


class Trainer:
    def __init__(self, inputs: Inputs, devices: list[Any], meter: Meter) -> None:
        self.inputs, self.layout = inputs, inputs.layout
        grid, self.rows = _mesh_and_rows(inputs, devices)
        self.stages = [Stage(inputs, own) for own in grid]
        # A replica's rows are padded to this, so that one program serves all passes.
        self.height = max(end - begin for passes in self.rows for begin, end in passes)
        self.streams = [stage.stream(self.height * len(self.rows)) for stage in self.stages]
        self.events = _events(self.layout.tasks, len(self.layout.chunks))
        self.chunks = {
            index: Chunk(stage, segments, self.height * len(self.rows), meter)
            for index, (segments, stage) in enumerate(zip(self.layout.chunks, itertools.cycle(self.stages)))
            if stage.own
        }
        self.held = {
            stage: Held(Optimizer(stage, [name for c in self._chunks_on(stage) for name in c.trained], meter))
            for stage in self.stages
            if stage.own
        }
        self.shares_tied = self.layout.pp > 1 and inputs.model["tied"] and inputs.parameters[TIED]["trains"]
        self.losses: list[jax.Array] = []

    def _chunks_on(self, stage: Stage) -> list[Chunk]:
        return [chunk for chunk in self.chunks.values() if chunk.stage is stage]

    def start(self) -> None:
        """From the first weights, with the programs that are compiled already."""
        for stage, held in self.held.items():
            held.weights, held.gradients, held.state = {}, {}, None
            held.weights = {name: stage.load(name) for chunk in self._chunks_on(stage) for name in chunk.names}
            held.state = held.optimizer.init({name: held.weights[name] for name in held.optimizer.trained})

    def load(self, step: int) -> None:
        """Puts a step's data on the devices."""
        batch, passes = self.inputs.batch(step), []
        for spans in zip(*self.rows, strict=True):
            begins, ends = np.array(spans).T[..., None]
            rows = begins + np.arange(self.height)
            own = {key: values[np.minimum(rows, ends - 1).ravel()] for key, values in batch.items()}
            own["targets"][(rows >= ends).ravel()] = IGNORED
            passes.append(own)
        tokens = np.count_nonzero(batch["targets"] != IGNORED)
        weight = np.full(len(passes[0]["targets"]), 1 / tokens, self.inputs.master)
        for stage, held in self.held.items():
            held.gradients = {}
            segments = [segment for chunk in self._chunks_on(stage) for segment in chunk.segments]
            masks = {f"keep/{segment}{site}" for segment in segments for site in ("", ".hidden", ".residual")}
            keys = [key for key in batch if key in masks or not key.startswith("keep/")]
            held.batches = [{key: stage.put(own[key], ROWS) for key in keys} for own in passes]
            for own in held.batches:
                own["weight"] = stage.put(weight, ROWS)

    def wait(self) -> None:
        jax.block_until_ready([(held.weights, held.gradients, held.batches) for held in self.held.values()])
        jax.block_until_ready(self.losses)

    def compute_gradients(self) -> None:
        """Afterwards the gradients are reduced, and not yet clipped."""
        passes, pp = len(self.rows[0]), self.layout.pp
        self.losses = []
        sums = {index: chunk.zeros() if passes > 1 else None for index, chunk in self.chunks.items()}
        for first in range(0, passes, self.layout.microbatches):
            given: dict[tuple[str, int, int], Any] = {}
            made: dict[tuple[str, int, int], Any] = {}
            for phase, index, microbatch, target in self.events:
                key = phase, index, microbatch
                if target is not None:
                    ends = self.stages[index % pp], self.stages[target % pp]
                    given[phase, target, microbatch] = move(made.pop(key, None), *ends, self.streams[target % pp])
                elif index in self.chunks:
                    sums[index] = self._run(key, first + microbatch, given.pop(key, None), sums[index], made)
        for index, chunk in self.chunks.items():
            self.held[chunk.stage].gradients |= sums[index] or {}
        if self.shares_tied:
            self._sum_tied()

    def _run(self, task: tuple[str, int, int], number: int, value: Any, sums: Any, made: dict[Any, Any]) -> Any:
        """Runs a task of the pass with that number. Leaves its results in `made`, and returns the chunk's gradients."""
        phase, index, microbatch = task
        chunk, backward, saved = self.chunks[index], ("backward", index, microbatch), ("saved", index, microbatch)
        held = self.held[chunk.stage]
        weights, batch = {name: held.weights[name] for name in chunk.names}, held.batches[number]
        if phase == "backward":
            if not chunk.is_fused:
                dy = batch["weight"] if chunk.is_last else value
                sums, made[backward] = chunk.backward(weights, made.pop(saved), dy, sums)
            return sums
        if chunk.is_fused:
            made[task], sums, made[backward] = chunk.both(weights, value, batch, batch["weight"], sums)
        else:
            made[task], made[saved] = chunk.forward(weights, value, batch)
        if chunk.is_last:
            self.losses.append(made.pop(task))
        return sums

    def _sum_tied(self) -> None:
        ends = self.stages[0], self.stages[-1]
        own = {stage: self.held[stage].gradients[TIED] for stage in ends if stage.own}
        for source, target in (ends, ends[::-1]):
            other = move(own.get(source), source, target, target.like(TIED, GRADIENT))
            if target.own:
                self.held[target].gradients[TIED] = own[target] + other

    def _share_squares(self) -> None:
        """The sum goes down the pipeline, and then back to every stage."""
        first = self.stages[0]
        squares = first.put(np.zeros((), self.inputs.master)) if first.own else None
        for index, stage in enumerate(self.stages):
            if index > 0:
                squares = move(squares, self.stages[index - 1], stage, stage.scalar())
            if held := self.held.get(stage):
                counted = {name: own for name, own in held.gradients.items() if name != TIED or stage is first}
                held.squares = squares = held.optimizer.add_squares(squares, counted)
        for after, stage in itertools.pairwise(reversed(self.stages)):
            squares = move(squares, after, stage, stage.scalar())
            if held := self.held.get(stage):
                held.squares = squares

    def update(self, step: int) -> None:
        self._share_squares()
        for stage, held in self.held.items():
            lr = stage.put(np.array(self.inputs.optimizer["lr"][step], self.inputs.master))
            trained = {name: held.weights[name] for name in held.optimizer.trained}
            trained, held.state = held.optimizer.update(trained, held.state, held.gradients, held.squares, lr)
            held.weights |= trained

    def totals(self, step: int) -> dict[Any, Json]:
        """Each working device's part of the latest step's manifest, read from the shards that it was given."""
        totals: dict[Any, Json] = {}
        for stage, held in self.held.items():
            norm = math.sqrt(float(held.squares.addressable_data(0)))
            for shard in held.batches[0]["inputs"].addressable_shards:
                rows = self.rows[(shard.index[0].start or 0) // self.height]
                tokens = sum(end - begin for begin, end in rows) * self.inputs.case["seq_len"]
                own = {"rows": rows, "tokens": tokens, "loss_sum": 0.0, "loss_tokens": 0, "clipping": {"norm": norm}}
                totals[shard.device] = own | {"lr": self.inputs.optimizer["lr"][step]}
            for losses, batch in zip(self.losses, held.batches, strict=True) if stage is self.stages[-1] else ():
                for shard in losses.addressable_shards:
                    totals[shard.device]["loss_sum"] += float(np.asarray(shard.data, np.float64).sum())
                for shard in batch["targets"].addressable_shards:
                    totals[shard.device]["loss_tokens"] += int(np.count_nonzero(np.asarray(shard.data) != IGNORED))
        return totals

    def state_bytes(self, devices: list[Any]) -> dict[Any, Json]:
        kinds = {"parameter_bytes": "weights", "gradient_bytes": "gradients", "optimizer_bytes": "state"}
        counted = {
            key: bytes_by_device(jax.tree.leaves([getattr(held, kind) for held in self.held.values()]))
            for key, kind in kinds.items()
        }
        return {device: {key: sizes[device] for key, sizes in counted.items()} for device in devices}
