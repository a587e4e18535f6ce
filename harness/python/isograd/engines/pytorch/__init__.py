"""The pytorch engine: the reference models under PyTorch's own parallelism."""

from isograd.engines.pytorch.rank import main as main
