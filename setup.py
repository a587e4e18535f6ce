"""Has CMake build the programs against this interpreter's PyTorch, and puts them inside the Python package."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def find_tool(name: str) -> str | None:
    """The environment's own first, whether or not it is activated."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))


def compiler_processes() -> str:
    by_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1_500_000_000
    return os.environ.get("ISOGRAD_JOBS") or str(max(1, min(len(os.sched_getaffinity(0)), by_memory)))


class BuildPrograms(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if importlib.util.find_spec("torch") is None:
            sys.exit("isograd builds against your own PyTorch: install torch, and pass pip --no-build-isolation")
        if (cmake := find_tool("cmake")) is None:
            sys.exit("isograd needs CMake 3.25 or later: pip install cmake ninja")
        options = [
            f"-DPython3_EXECUTABLE={sys.executable}",
            f"-DCMAKE_PREFIX_PATH={sys.prefix}",
            "-DISOGRAD_TORCH_OF_PYTHON=ON",
        ]
        if ninja := find_tool("ninja"):
            options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        target = Path(self.build_lib).resolve() / "isograd" / "_native"
        shutil.rmtree(target, ignore_errors=True)
        # A build that was kept would go on using the PyTorch of the last install.
        with tempfile.TemporaryDirectory() as build:
            for arguments in (
                ["-S", str(ROOT), "-B", build, *options],
                ["--build", build, "--parallel", compiler_processes()],
                ["--install", build, "--prefix", str(target), "--component", "programs", "--strip"],
            ):
                if subprocess.run([cmake, *arguments], check=False).returncode != 0:
                    sys.exit("isograd: CMake failed, as it says above; docs/setup.md lists what the build needs")


setup(
    version=re.findall(r"project\(isograd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text(encoding="utf-8"))[0],
    # It has no sources here, and makes the wheel one for this platform only.
    ext_modules=[Extension("isograd._native", [])],
    cmdclass={"build_ext": BuildPrograms},
)
