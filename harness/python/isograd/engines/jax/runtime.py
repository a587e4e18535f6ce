"""Starts JAX, with the devices of all the launch's ranks."""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import jax

from isograd.jax.distributed import devices_by_rank, join, meet
from isograd.runtime.launch import Launch


class Runtime:
    def __init__(self, launch: Launch) -> None:
        placement = launch.job["placement"]
        on_gpus = placement["device"] == "cuda"
        per_device = launch.job["cases"][0]["config"].get("processes") == "per-device"
        self._is_alone = not per_device or launch.world_size == 1
        own = launch.world_size if self._is_alone else 1
        # XLA would take a thread for every core, and most of a GPU's memory, which the judge needs too.
        os.environ.setdefault("PJRT_NPROC", str(own * int(os.environ.get("OMP_NUM_THREADS", "1").split(",")[0])))
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Ranks that would share GPUs only say that they cannot, and need none for that.
        on_gpus = on_gpus and not placement["shares_devices"]
        jax.config.update("jax_platforms", "cuda" if on_gpus else "cpu")
        jax.config.update("jax_num_cpu_devices", own)
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        if self._is_alone:
            # A benchmark starts new processes for each round. Only a job's first process would get its programs back,
            # and a program that was loaded can deadlock with one that was compiled.
            jax.config.update("jax_compilation_cache_dir", str(Path(launch.job["quiet_lock"]).with_name("jax-cache")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        else:
            join(launch)
        try:
            found = devices_by_rank()
        except RuntimeError as error:
            if not on_gpus:
                raise
            raise RuntimeError(f"{sys.executable}'s JAX sees no GPU; use --device cpu, or another --python") from error
        self.devices: list[Any] = found[: launch.world_size]  # By rank.
        self._meetings = itertools.count()

    def meet(self) -> None:
        if not self._is_alone:
            meet(f"isograd-{next(self._meetings)}")
