"""Prints the interpreter's versions as JSON, without the seconds that importing a framework takes."""

import importlib.metadata
import importlib.util
import json
import platform
import runpy
from contextlib import suppress
from pathlib import Path


def main(*more: str) -> None:
    versions = {"python": platform.python_version()}
    # A PyTorch that was built from source may have no metadata.
    if (found := importlib.util.find_spec("torch")) is not None and found.origin is not None:
        versions["pytorch"] = runpy.run_path(str(Path(found.origin).with_name("version.py")))["__version__"]
    for name in ("jax", "optax", *filter(None, more)):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    print(json.dumps(versions))
