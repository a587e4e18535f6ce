"""fork_ranks.py N SCRIPT ARGS... starts N ranks for the price of one import of PyTorch. They meet through a file."""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist


def be_rank(rank, size, store, words):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers["env"] = lambda *_, **__: iter([(dist.FileStore(store, size), rank, size)])
    sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


with tempfile.TemporaryDirectory() as folder:
    size, fork = int(sys.argv[1]), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=(rank, size, f"{folder}/store", sys.argv[2:])) for rank in range(size)]
    for rank in ranks:
        rank.start()
    while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
        multiprocessing.connection.wait([rank.sentinel for rank in alive])
    for rank in alive:
        rank.kill()
sys.exit(int(any(rank.exitcode for rank in ranks)))
