"""`verify -- COMMAND` and `audit` put this folder on PYTHONPATH, so every interpreter of the job runs this first."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _run_the_hidden_one() -> None:
    others = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _is_launcher() -> bool:
    """These import PyTorch too, and would only start more slowly."""
    names = {"torchrun", "accelerate", "deepspeed", "torch.distributed.run", "torch.distributed.launch"}
    return any(
        Path(word).name in names or word.startswith("deepspeed.launcher")
        for word in sys.orig_argv[1:4]
        if not word.endswith(".py")
    )


def _audit(_: object) -> None:
    try:
        importlib.import_module("isograd.audit.rank").prepare()
    except Exception as error:
        print(f"isograd: this process is not audited: {error!r}", file=sys.stderr)


_run_the_hidden_one()
if {"ISOGRAD_ATTACH", "ISOGRAD_AUDIT"} & os.environ.keys() and sys.version_info >= (3, 10) and not _is_launcher():
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from isograd.runtime.attach import note_failures, note_start, when_imported, when_torch_is_imported

    sys.path.append(sys.path.pop(0))
    if "ISOGRAD_ATTACH" in os.environ:
        note_start()
        note_failures()
        when_torch_is_imported(lambda _: importlib.import_module("isograd.record.attached").prepare())
        when_imported("jax", lambda _: importlib.import_module("isograd.record_jax").attach())
        when_imported("optax", lambda optax: importlib.import_module("isograd.record_jax").follow_optax(optax))
    else:
        when_torch_is_imported(_audit)
