"""A rank's side of the launch folder, which harness/protocol/job.hpp describes."""

import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

from isograd.flight import Flight

Json = dict[str, Any]


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: Json | list[Any]) -> None:
    """Readers see the whole file or none. A number that is not finite becomes null."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}.draft")
    draft.write_text(json.dumps(_finite(content)))
    draft.replace(path)


class Launch:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        self.job: Json = json.loads((self.folder / "job.json").read_text(encoding="utf-8"))
        self.rank = int(os.environ["ISOGRAD_RANK"])
        self.local_rank = int(os.environ["ISOGRAD_LOCAL_RANK"])
        self.world_size: int = self.job["world_size"]
        self.flight = Flight(Path(os.environ["ISOGRAD_RECORD"]))
        roll = self.folder / "roll.json"
        # Of each rank.
        self.hosts = ["localhost"] * self.world_size
        if roll.exists():
            self.hosts = [seat["host"] for seat in json.loads(roll.read_text(encoding="utf-8"))]
        self.on_one_host = len(set(self.hosts)) == 1

    def has(self, name: str) -> bool:
        # Listing the folder makes a network file system look again.
        return name in os.listdir(self.folder)

    def agree_on_address(self, purpose: str) -> tuple[str, int]:
        """A free port on rank 0's host."""
        path = self.folder / f"port-{purpose}"
        if self.rank == 0:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1" if self.on_one_host else "", 0))
                write_json(path, {"port": probe.getsockname()[1]})
        while not self.has(path.name):
            time.sleep(0.01 if self.on_one_host else 0.1)
        return "127.0.0.1" if self.on_one_host else self.hosts[0], int(json.loads(path.read_text())["port"])

    def done(self, index: int, ending: Json) -> None:
        write_json(self.folder / f"done-{index}", ending)
