"""Prints the interpreter's versions as JSON, without the seconds that importing PyTorch takes."""

import importlib.util
import json
import platform
import runpy
import sys
from pathlib import Path


def main() -> None:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        sys.exit("it has no PyTorch")
    version = runpy.run_path(str(Path(found.origin).with_name("version.py")))["__version__"]
    print(json.dumps({"python": platform.python_version(), "pytorch": version}))
