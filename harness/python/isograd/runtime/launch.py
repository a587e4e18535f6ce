"""A rank's side of the launch folder, which harness/protocol/job.hpp describes."""

import os
import socket
import time
from pathlib import Path

from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json, read_json, write_json


class Launch:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        self.job: Json = read_json(self.folder / "job.json")
        self.rank = int(os.environ["ISOGRAD_RANK"])
        self.local_rank = int(os.environ["ISOGRAD_LOCAL_RANK"])
        self.world_size: int = self.job["world_size"]
        self.flight = FlightRecord(Path(os.environ["ISOGRAD_RECORD"]))
        # Each rank's host. A launch on this host alone has no such file.
        hosts = self.folder / "locations.json"
        self.hosts = [rank["host"] for rank in read_json(hosts)] if hosts.exists() else ["localhost"] * self.world_size
        self.on_one_host = len(set(self.hosts)) == 1

    def has(self, *names: str) -> bool:
        # Listing the folder makes a network file system look again.
        return set(names) <= set(os.listdir(self.folder))

    def agree_on_address(self, purpose: str) -> tuple[str, int]:
        """A free port on rank 0's host."""
        path = self.folder / f"port-{purpose}"
        if self.rank == 0:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1" if self.on_one_host else "", 0))
                write_json(path, {"port": probe.getsockname()[1]})
        while not self.has(path.name):
            time.sleep(0.01 if self.on_one_host else 0.1)
        return "127.0.0.1" if self.on_one_host else self.hosts[0], int(read_json(path)["port"])

    def done(self, index: int, ending: Json) -> None:
        write_json(self.folder / f"done-{index}", ending)
