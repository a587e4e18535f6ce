"""start.py MODULE [ARGS] runs one of the package's programs, in an interpreter that need not have it installed."""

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
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
