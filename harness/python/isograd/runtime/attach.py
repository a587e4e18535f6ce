"""A process that the user's own command started: how it was started, and when it imports what."""

import contextlib
import importlib.abc
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from isograd.trace.files import Json, read_json, write_json

FOLDER = "ISOGRAD_ATTACH"
_START = "ISOGRAD_START"
# Of options, parameters and attributes.
COUNTS_RANKS = re.compile(
    r"(?i)(^|[-_.])(world[-_]?size|n(um)?[-_]?(procs?|processes|gpus?|ranks|devices)|gpus|devices)([-_]per[-_]node)?$"
)
_IS_RANK = re.compile(r"^--(local[-_])?rank$")


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_finding = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None:
            return None
        real = spec.loader.exec_module

        def execute(module: ModuleType) -> None:
            real(module)
            sys.meta_path.remove(self)
            self._then(module)

        spec.loader.exec_module = execute
        return spec


def when_imported(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))


def when_torch_is_imported(then: Callable[[Any], None]) -> None:
    """The hooks load parts of PyTorch that need all of spmd_types, which may be what is importing PyTorch."""
    waiting: list[Any] = []

    def start(torch: Any) -> None:
        is_importing = getattr(getattr(sys.modules.get("spmd_types"), "__spec__", None), "_initializing", False)
        waiting.append(torch) if is_importing else then(torch)

    when_imported("spmd_types", lambda _: then(waiting.pop()) if waiting else None)
    when_imported("torch", start)


def note_start() -> None:
    """A child of multiprocessing has its parent's start, which is the script's."""
    if not any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
        path = Path(os.environ[FOLDER]) / f"start-{os.uname().nodename}-{os.getpid()}"
        write_json(path, {"words": sys.orig_argv[1:], "folder": os.getcwd(), "variables": dict(os.environ)})
        os.environ[_START] = str(path)


def note_lack_of_gpus(folder: Path, error: BaseException) -> None:
    """Only its text tells such an error, in the words of CUDA, NCCL or Lightning."""
    if re.search("invalid device ordinal|Duplicate GPU detected|But your machine only has", str(error)):
        write_json(folder / "done-lacks-gpus", {})


def note_failures() -> None:
    """A launcher's own traceback would bury that of a script that fails before it is a rank."""
    report, folder = sys.excepthook, Path(os.environ[FOLDER])

    def fail(kind: Any, error: BaseException, frames: Any) -> None:
        with contextlib.suppress(OSError):
            note_lack_of_gpus(folder, error)
        if FOLDER in os.environ:
            with contextlib.suppress(OSError), (folder / "first-failure.log").open("x") as file:
                traceback.print_exception(kind, error, frames, file=file)
        report(kind, error, frames)

    sys.excepthook = fail


def for_ranks(arguments: list[str], world_size: int, rank: int, ranks: int) -> list[str]:
    """Rank 0's arguments for a rank of a smaller run, with its numbers in options such as --world_size."""
    changed = list(arguments)
    for index, word in enumerate(arguments):
        name, equals, value = word.partition("=")
        for pattern, old, new in ((COUNTS_RANKS, world_size, ranks), (_IS_RANK, 0, rank)):
            if pattern.search(name) and value == str(old):
                changed[index] = f"{name}={new}"
            elif pattern.search(word) and not equals and arguments[index + 1 : index + 2] == [str(old)]:
                changed[index + 1] = str(new)
    return changed


def one_process_start() -> Json:
    """How to start this rank's script on one process. Its `script` is empty if Python was given none."""
    start: Json = read_json(Path(os.environ[_START]))
    words = start.pop("words")
    while words and words[0].startswith("-") and words[0][:2] not in ("-m", "-c", "-"):
        del words[: 2 if words[0] in ("-X", "-W") else 1]
    is_module = bool(words) and words[0].startswith("-m")
    if is_module:
        words[:1] = filter(None, [words[0][2:]])
    # The reference run has a launcher of its own.
    theirs = ("ISOGRAD_", "OMPI_", "PMI", "PRTE_", "HYDRA_", "TORCHELASTIC_")
    variables = {name: value for name, value in start["variables"].items() if not name.startswith(theirs)}
    script = words[0] if words and not words[0].startswith("-") else ""
    command = {"script": script, "is_module": is_module, "arguments": words[1:]}
    return start | command | {"variables": variables, "interpreter": sys.executable}
