"""The `isograd` command of a pip install. It becomes the program, which lies inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "_native/lib/isograd/bin/isograd"
    if not program.exists():
        sys.exit("isograd: this copy of the package has no programs; run isograd itself, or install it with pip")
    os.environ.setdefault("ISOGRAD_PYTHON", sys.executable)
    # Python ignores these, which the program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [str(program) if __name__ == "__main__" else sys.argv[0], *sys.argv[1:]])


if __name__ == "__main__":
    main()
