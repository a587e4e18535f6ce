"""What a script would leave behind: files that libraries write from C++ or Rust, and runs in experiment trackers."""

import os
from typing import Any

import torch

from isograd.record.adapter import Adapter, Function, Process, patch
from isograd.runtime.attach import when_imported

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Leftovers(Adapter):
    def prepare(self, process: Process) -> None:
        journal, scratch = process.journal, process.scratch

        def writes(position: int) -> Function:
            def write(real: Function, *arguments: Any, **options: Any) -> Any:
                journal.note(
                    arguments[position] if len(arguments) > position else options.get("filename"), follows_link=True
                )
                return real(*arguments, **options)

            return write

        os.environ.update(_TRACKERS_OFF, MLFLOW_TRACKING_URI=(scratch / "mlruns").as_uri())
        journal.install()
        patch(torch.serialization, "_open_zipfile_writer", writes(0))
        for name in ("safetensors.torch", "safetensors.numpy"):
            when_imported(name, lambda module: patch(module, "serialize_file", writes(1)))
