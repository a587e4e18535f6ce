"""The pytorch engine: the reference models under PyTorch's own parallelism."""

from isograd.engine.rank import main

__all__ = ["main"]
