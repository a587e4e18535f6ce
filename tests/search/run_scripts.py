"""Runs scripts one after another on the same ranks, since starting PyTorch takes longer than any of them."""

import runpy
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.init_process_group = dist.destroy_process_group = lambda *_: None
for script in sys.argv[1:]:
    torch.set_default_dtype(torch.float32)
    try:
        runpy.run_path(script)
        outcome = "passes"
    except AssertionError:
        outcome = traceback.format_exc()
    Path(f"{script}.{dist.get_rank()}").write_text(outcome)
    dist.barrier()
