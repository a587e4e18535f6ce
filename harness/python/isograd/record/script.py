"""Puts the recorder around a script."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import isograd
from isograd.record.adapter import Adapter, Process
from isograd.record.adapters import ADAPTERS
from isograd.record.hooks import Hooks
from isograd.record.models import Models
from isograd.record.noise import Noise
from isograd.record.recorder import Recorder
from isograd.record.runs import Run
from isograd.runtime.journal import Journal
from isograd.runtime.launch import Launch
from isograd.trace.files import Json


def stand_in_for_gpus(adapters: list[Adapter], process: Process) -> None:
    process.gpu_only = tuple(name for adapter in adapters for name in adapter.gpu_only)
    for adapter in adapters if torch.accelerator.device_count() == 0 else ():
        adapter.stand_in(process)


def surround(launch: Launch, **facts: Any) -> tuple[list[Adapter], Journal]:
    """Stands in for GPUs that are not there, and keeps the script from leaving anything behind."""
    job = launch.job
    adapters: list[Adapter] = [adapter() for adapter in ADAPTERS]
    journal = Journal(Path(job["journal"]), [launch.folder, Path(job["trace"])])
    asked = partial(launch.done, "asks-for-gpus", {})
    process = Process(journal, launch.folder, job["gpus"], job["claims_gpus"], asked, lambda: None, None)
    process = replace(process, without=tuple(job["without"]), shares_gpus=job["shares_gpus"], **facts)
    stand_in_for_gpus(adapters, process)
    for adapter in adapters:
        adapter.prepare(process)
    return adapters, journal


def record(
    launch: Launch, run: Run, on_end: Callable[[Json], None], past_end: Callable[[], None], **facts: Any
) -> Hooks:
    """Puts the hooks in place. `facts` are those of `Process`."""

    def note(fact: str, value: Any) -> None:
        setattr(recorder.facts, fact, value)

    facts |= {"on_gpu_use": partial(note, "stands_in", True), "on_compression": partial(note, "compression")}
    facts |= {"on_gpu_sharing": partial(note, "shares_gpu", True)}
    noise = Noise(launch.job["accept"], "dropout" not in launch.job["without"])
    adapters, journal = surround(launch, **facts)
    recorder: Recorder = Recorder(run, Models(adapters), noise, on_end)
    isograd._recorder = recorder
    recorder.on_training = lambda: setattr(journal, "is_training", True)
    hooks = Hooks(recorder, past_end)
    hooks.install()
    if run.replay is not None:
        run.replay.install(recorder)
    return hooks
