"""The recorder that `isograd verify` runs a script under."""

from isograd.record.process import main as main
