"""The parallel run. A process writes a rank's files for each of its devices."""

import os
import sys
import time
from typing import Any

import jax

from isograd.jax.arrays import device_keys, to_array
from isograd.jax.distributed import devices_by_rank, join, own_ranks
from isograd.record_jax.hooks import before_backends, patch
from isograd.record_jax.losses import choose_samples
from isograd.record_jax.runs import Pass, Pieces, Run
from isograd.record_jax.stopwatch import Stopwatch
from isograd.record_jax.taps import Leaves, coordinates
from isograd.runtime.attach import FOLDER, one_process_start
from isograd.runtime.journal import Journal
from isograd.runtime.launch import Launch
from isograd.runtime.script import wait_to_be_ended
from isograd.trace.files import Json
from isograd.trace.steps import StepWriter

_ALONE = (
    "the command trains on one device, so there is no parallel run to judge. On CPUs, JAX_NUM_CPU_DEVICES gives it "
    "more."
)


class ParallelRun(Run):
    def __init__(self, launch: Launch, journal: Journal, is_attached: bool) -> None:
        super().__init__(launch, journal)
        self._is_attached, self.has_joined = is_attached, False
        self._ranks: dict[Any, int] = {}
        self._own: dict[Any, int] = {}
        self._writers: dict[tuple[int, Any], StepWriter] = {}
        self._stopwatch = Stopwatch(launch, self._own)
        self._is_exiting = False

    def join(self) -> None:
        if self.has_joined:
            return
        self.has_joined = True
        self._ranks = {device: rank for rank, device in enumerate(devices_by_rank())}
        self._own |= own_ranks(list(self._ranks))
        if len(self._ranks) == 1:
            self.give_up(_ALONE)
        if not self._is_attached and len(self._ranks) != self.launch.world_size:
            self.give_up(f"-n is {self.launch.world_size}, but JAX finds {len(self._ranks)} devices.")
        if self._is_attached:
            if jax.process_index() == 0:
                self.launch.done("start", one_process_start())
            # What this process starts, such as a loader's workers, is no rank.
            del os.environ[FOLDER]
            self.launch.join(min(self._own.values()), len(self._ranks))
            self.launch.flight.begin()
            self.launch.flight.watch()

    def before_update(self, gradients: Leaves, parameters: Leaves, state: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        self.join()
        if self.is_recording:
            return super().before_update(gradients, parameters, state)
        self._stopwatch.tap(gradients)
        return {}, {}, {}

    def _writer(self, step: int, device: Any) -> StepWriter:
        if (step, device) not in self._writers:
            self._writers[step, device] = StepWriter(self.trace, step, self._own[device], self.launch.flight.progress)
        return self._writers[step, device]

    def _write(self, step: int, device: Any, **kinds: Pieces) -> None:
        writer = self._writer(step, device)
        for kind, pieces in kinds.items():
            for name, (region, values) in pieces.items():
                writer.add(kind, name, region, to_array(values))
        writer.write_values()

    def close_step(self, step: int, following: dict[Any, Pieces]) -> None:
        self._last = following
        for device, seen in self.seen[step].items():
            self._write(step, device, **{kind: seen.kinds.get(kind, {}) for kind in ("parameter", "gradient")})
            if step == self.judged.start > 0:
                self._write(step - 1, device, state=seen.kinds.get("state", {}))

    def _share(self, device: Any, found: Pass, chosen: list[int]) -> tuple[slice, list[Any]]:
        """The rows that a device has of a pass, and the devices that may rightly have the same."""
        devices, whole = found.call.devices, slice(None)
        if found.mesh is not None:
            places = [coordinates(found.mesh, place) for place in range(len(devices))]
            data = [[index for axis, index in own.items() if axis not in self.model_axes] for own in places]
            return whole, [
                other for other, own in zip(devices, data, strict=True) if own == data[devices.index(device)]
            ]
        if chosen and chosen[0] < len(found.inputs) and (rows := found.call.rows_of(found.inputs[chosen[0]])):
            return rows[device], [other for other in devices if rows[other] == rows[device]]
        # Devices that XLA lets exchange nothing each compute it all.
        return whole, devices if found.call.communicates else []

    def _manifest(self, step: int, device: Any, chosen: list[int]) -> Json:
        passes = self.seen[step][device].passes if step in self.judged else []
        shares = [self._share(device, found, chosen) for found in passes]
        script = self.script_keys(passes, chosen, [rows for rows, _ in shares])
        peers = sorted({self._ranks[other] for _, others in shares for other in others})
        script |= {"peers": peers, "degrees": self._degrees(), "processes": jax.process_count()}
        tokens = sum(len(found["inputs"][0]["views"][0]) if found["inputs"] else 1 for found in script["passes"])
        return device_keys(device) | {"tokens": tokens, "script": script}

    def _degrees(self) -> dict[str, int]:
        sizes = self.mesh.shape.items() if self.mesh is not None else ()
        return {axis if isinstance(axis, str) else "pmap": size for axis, size in sizes if size > 1}

    def _close_manifests(self, steps: int) -> None:
        """Only now, since it takes several steps to tell samples from frozen weights."""
        every = [seen for devices in self.seen.values() for seen in devices.values()]
        chosen = choose_samples([found.inputs for seen in every for found in seen.passes])
        for device in self._own:
            self._write(steps, device, parameter=self._last.get(device, {}))
            for step in range(max(0, self.judged.start - 1), steps + 1):
                self._writer(step, device).close(self._manifest(step, device, chosen))

    def end(self, steps: int) -> None:
        if steps > self.judged.start:
            self._close_manifests(steps)
        is_cpu = jax.default_backend() == "cpu"
        ending: Json = dict.fromkeys(("shares_gpu", "stands_in"), False) | {"skipped": 0, "compression": None}
        ending |= {"recorder": __package__, "steps": steps, "called": self.steps > 0, "communicates": True}
        ending |= {"precision": self.precision(), "masks": self.has_masks, "device": "cpu" if is_cpu else "cuda"}
        ending["backend"] = "nccl" if not is_cpu else "gloo" if jax.process_count() > 1 else "other"
        ending["layout"] = ",".join(f"{axis}={size}" for axis, size in self._degrees().items()) or "unknown"
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for rank in self._own.values():
            # Only the command's status will tell whether the script ended well.
            self.launch.done(rank, ending | {"exits": True} if self._is_exiting and self._is_attached else ending)
        # The next step is traced again, with the stopwatch alone.
        jax.clear_caches()

    def finish(self) -> None:
        self._is_exiting = True
        self.join()
        super().finish()
        self._stopwatch.stop()
        names = [f"done-timed-{rank}" for rank in self._ranks.values()]
        # Other processes may still need this one's coordinator.
        while not self._is_attached and not self.launch.has(*names):
            time.sleep(0.01)


def _provide_devices(launch: Launch, is_attached: bool) -> None:
    """With -n, a script that starts JAX's distributed runtime gets a process a device, and any other gets one."""

    def choose_devices() -> None:
        if is_attached:
            is_told = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
            if not (is_told or jax.distributed.is_initialized()):
                jax.config.update("jax_num_cpu_devices", launch.job["gpus"])
        elif jax.distributed.is_initialized():
            jax.config.update("jax_num_cpu_devices", 1)
        elif launch.rank == 0:
            jax.config.update("jax_num_cpu_devices", launch.world_size)
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(launch.world_size))))
        else:
            wait_to_be_ended(launch)

    before_backends(choose_devices)
    if not is_attached:
        patch(jax.distributed, "initialize", lambda *_, **__: join(launch))


def start(launch: Launch, journal: Journal, is_attached: bool) -> ParallelRun:
    run = ParallelRun(launch, journal, is_attached)
    _provide_devices(launch, is_attached)
    return run
