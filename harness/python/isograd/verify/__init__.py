"""The recorder that `isograd verify` runs a script under."""

from isograd.verify.process import main

__all__ = ["main"]
