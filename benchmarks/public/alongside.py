"""As a sitecustomize module, for a job that runs without `verify`: counts its steps, and stands in for missing GPUs."""

import itertools
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from isograd.runtime.attach import when_imported, when_torch_is_imported

_steps = itertools.count(1)


def _count(optimizer: Any, *_: Any) -> None:
    is_wrapper = hasattr(optimizer, "optimizer") or hasattr(optimizer, "_optimizer")
    step = 0 if is_wrapper else next(_steps)
    if step == 3 and "STOPWATCH" in os.environ:
        Path(os.environ["STOPWATCH"]).touch()
    if step > 300:
        sys.exit(0)


def _stand_in(_: Any) -> None:
    from isograd.record.adapters import ADAPTERS
    from isograd.record.adapters.lightning import Lightning
    from isograd.record.script import stand_in_for_gpus

    claims_gpus = "CLAIMS_GPUS" in os.environ
    process: Any = SimpleNamespace(gpus=2, claims_gpus=claims_gpus, give_up=None, on_gpu_use=bool, on_gpu_question=bool)
    stand_in_for_gpus([adapter() for adapter in ADAPTERS], process)
    Lightning().prepare(process)


when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(_count))
if not any(word.endswith(("torchrun", "accelerate")) for word in sys.orig_argv[:2]):
    when_torch_is_imported(_stand_in)
