"""A rank's side of the launch folder, which harness/protocol/job.hpp describes."""

import json
import math
import os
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


def write_json(path: Path, content: Json | list[Json]) -> None:
    """Readers see the whole file or none. A number that is not finite becomes null."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps(_finite(content)))
    draft.replace(path)


class Launch:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).absolute()
        self.job: Json = json.loads((self.folder / "job.json").read_text(encoding="utf-8"))
        self.rank = int(os.environ["ISOGRAD_RANK"])
        self.local_rank = int(os.environ["ISOGRAD_LOCAL_RANK"])
        self.world_size: int = self.job["world_size"]
        self.flight = Flight(self.folder / f"rank-{self.rank}.record")

    def done(self, index: int, ending: Json) -> None:
        write_json(self.folder / f"done-{index}", ending)
