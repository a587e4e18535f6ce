"""As a sitecustomize module, notes when a job that runs without isograd has made its third optimizer step."""

import itertools
import os
from pathlib import Path
from typing import Any

from isograd.runtime.attach import when_imported

_steps = itertools.count(1)


def _count(optimizer: Any, *_: Any) -> None:
    is_wrapper = hasattr(optimizer, "optimizer") or hasattr(optimizer, "_optimizer")
    if not is_wrapper and next(_steps) == 3:
        Path(os.environ["STOPWATCH"]).touch()


when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(_count))
