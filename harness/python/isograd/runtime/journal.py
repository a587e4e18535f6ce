"""Notes what a script is about to do to files, so that each run finds them as they were, and so does the user."""

import fcntl
import hashlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from isograd.trace.files import read_json, write_json

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event, the positions of a path that it changes and of that path's folder descriptor.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
}
_CACHES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
# A new folder that grows past this before training begins holds a download, which the next run should find.
_DOWNLOAD_BYTES = 8 << 20


class Journal:
    def __init__(self, folder: Path, ours: list[Path]) -> None:
        """Nothing in `ours` or in a cache is noted."""
        self._folder, self._is_noting = folder, False
        caches = [os.environ[name] for name in _CACHES if os.environ.get(name)]
        roots: list[str | Path] = [
            *ours,
            folder,
            *caches,
            Path.home() / ".cache",
            Path.home() / ".triton",
            "/dev",
            "/proc",
            "/sys",
        ]
        self._exempt = tuple(f"{os.path.realpath(root)}/" for root in roots)
        self.is_training = False
        folder.mkdir(exist_ok=True)

    def install(self) -> None:
        def audit(event: str, arguments: Any) -> None:
            if event == "open" and arguments[2] & _WRITES:
                self.note(arguments[0], follows_link=True)
            for path, folder in _EVENTS.get(event, []):
                self.note(
                    arguments[path], arguments[folder] if folder is not None else None, whole=event == "os.rename"
                )

        sys.addaudithook(audit)

    def note(self, path: Any, descriptor: int | None = None, follows_link: bool = False, whole: bool = False) -> None:
        """Call it before the path is changed. `whole` is for a folder that goes with all that it holds."""
        if self._is_noting or not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.path.join(f"/proc/self/fd/{descriptor}" if descriptor not in (None, -1) else "", os.fsdecode(path))
        parent, leaf = os.path.split(os.path.abspath(name))
        place = Path(os.path.realpath(name) if follows_link else os.path.join(os.path.realpath(parent), leaf))
        if f"{place}/".startswith(self._exempt) or any(
            part.startswith(("__pycache__", "torchinductor_", "pymp-")) for part in place.parts
        ):
            return
        self._is_noting = True
        try:
            with (self._folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                for item in [place, *(place.rglob("*") if whole and not place.is_symlink() and place.is_dir() else ())]:
                    self._save(item)
        finally:
            self._is_noting = False

    def _save(self, path: Path) -> None:
        entry = self._folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"
        if entry.exists():
            return
        kind = "file" if path.is_symlink() or path.is_file() else "folder" if path.is_dir() else None
        if kind is None and path.exists():
            return  # A pipe or a socket.
        if kind == "file":
            shutil.copy2(path, entry.with_suffix(".saved"), follow_symlinks=False)
        write_json(entry, {"path": str(path), "was": kind, "at": time.time(), "is_early": not self.is_training})


def _is_download(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file()) > _DOWNLOAD_BYTES


def _restore(path: Path, was: str | None, saved: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        if was != "folder":
            shutil.rmtree(path)
    elif was != "file" or path.is_symlink() or saved.is_symlink():
        path.unlink(missing_ok=True)
    if was is not None:
        (path if was == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
    if was == "file":
        # Into the file that is there, which may have other names too.
        shutil.copy2(saved, path, follow_symlinks=False)
        saved.unlink()


def restore(folder: Path, keeps_downloads: bool) -> None:
    entries = sorted(((file, read_json(file)) for file in folder.glob("*.json")), key=lambda entry: -entry[1]["at"])
    # First what training wrote, so that a checkpoint does not make its folder look like a download.
    for is_early in (False, True):
        chosen = [(file, Path(entry["path"]), entry["was"]) for file, entry in entries if entry["is_early"] == is_early]
        kept = {path for _, path, was in chosen if keeps_downloads and is_early and was is None and _is_download(path)}
        for file, path, was in chosen:
            if path not in kept and kept.isdisjoint(path.parents):
                _restore(path, was, file.with_suffix(".saved"))
                file.unlink()


def main(folder: str, when: str) -> None:
    restore(Path(folder), keeps_downloads=when == "between")
