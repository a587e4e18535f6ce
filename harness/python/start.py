"""start.py MODULE [ARGS] runs one of the package's programs, in an interpreter that need not have it installed."""

import gc
import importlib
import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"it is Python {sys.version.split()[0]}, and isograd needs 3.10 or later")
    # The launcher's own TMPDIR is in memory, and gone after the launch.
    if (temporary := os.environ.pop("ISOGRAD_TMPDIR", None)) is not None:
        os.environ.pop("TMPDIR", None)
        os.environ.update({"TMPDIR": temporary} if temporary else {})
    # What the imports make lives for good, so neither the collector nor the search for a script's models need see it.
    gc.disable()
    program = importlib.import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    program.main(*sys.argv[2:])
