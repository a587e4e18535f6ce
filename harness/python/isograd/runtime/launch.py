"""A rank's side of the launch folder, which harness/protocol/job.hpp describes."""

import os
import socket
import sys
import time
from pathlib import Path

from isograd.runtime.flight import FlightRecord
from isograd.trace.files import Json, read_json, write_json


class Launch:
    def __init__(self, folder: str, has_keeper: bool = True) -> None:
        """With no keeper, the process is no rank until join() says so."""
        self.folder = Path(folder).absolute()
        self.job: Json = read_json(self.folder / "job.json")
        self.rank = int(os.environ["ISOGRAD_RANK"]) if has_keeper else 0
        self.local_rank = int(os.environ["ISOGRAD_LOCAL_RANK"]) if has_keeper else 0
        self.world_size: int = self.job["world_size"]
        self.flight = FlightRecord(Path(os.environ["ISOGRAD_RECORD"]) if has_keeper else None)
        # Each rank's host. A launch on this host alone has no such file.
        hosts = self.folder / "locations.json"
        self.hosts = [rank["host"] for rank in read_json(hosts)] if hosts.exists() else ["localhost"] * self.world_size
        self.on_one_host = len(set(self.hosts)) == 1

    def join(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self.flight = FlightRecord.without_keeper(self.folder / f"rank-{rank}.record")
        log = os.open(self.folder / f"rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        os.close(log)
        write_json(self.folder / "world.json", {"world_size": world_size})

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

    def done(self, index: int | str, ending: Json) -> None:
        write_json(self.folder / f"done-{index}", ending)
