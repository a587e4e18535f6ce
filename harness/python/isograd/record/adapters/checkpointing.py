"""Activation checkpointing, which calls modules again during backward."""

from isograd.record.adapter import Adapter, in_backward


class Checkpointing(Adapter):
    wrapped_attribute = "_checkpoint_wrapped_module"

    def ignores_forward(self, depth: int) -> bool:
        return in_backward()
