"""What a script would leave behind: files that libraries write from C++ or Rust, and runs in experiment trackers."""

from typing import Any

import torch

from isograd.record.adapter import Adapter, Function, Process, patch
from isograd.runtime.attach import when_imported
from isograd.runtime.variables import switch_off_trackers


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

        switch_off_trackers(scratch)
        journal.install()
        patch(torch.serialization, "_open_zipfile_writer", writes(0))
        for name in ("safetensors.torch", "safetensors.numpy"):
            when_imported(name, lambda module: patch(module, "serialize_file", writes(1)))
