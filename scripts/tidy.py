"""Runs clang-tidy on sources in parallel, and skips those that passed before with the same inputs."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def clang_flags(command: str) -> list[str]:
    """GCC's flags, without those that only GCC reads, such as its precompiled header."""
    compiler, *words = shlex.split(command)
    prefix = Path(compiler).parent.parent
    flags = [
        f"--gcc-toolchain={prefix}",
        "--target=x86_64-conda-linux-gnu",
        f"--sysroot={prefix}/x86_64-conda-linux-gnu/sysroot",
    ]
    for previous, word in zip([compiler, *words], words, strict=False):
        if previous == "-isystem" or word.startswith(("-isystem", "-I", "-D", "-std=")):
            flags.append(word)
    return flags


def with_project_headers(path: Path, seen: dict[Path, str]) -> dict[Path, str]:
    if path not in seen and path.exists():
        seen[path] = path.read_text()
        for header in re.findall(r'^#include "(.+)"', seen[path], re.MULTILINE):
            with_project_headers(Path(header), seen)
    return seen


def passes(tool: str, cache: Path, source: Path, entry: dict[str, str]) -> bool:
    flags = clang_flags(entry["command"])
    # The checkout's own path is left out, so that a fresh clone finds the same results.
    portable = [flag for flag in flags if not flag.startswith("-I")]
    inputs = [tool, portable, Path(".clang-tidy").read_text(), *with_project_headers(source, {}).values()]
    stamp = cache / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    if stamp.exists():
        return True
    command = [tool, "--quiet", "--config-file=.clang-tidy", entry["file"], "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--database", type=Path, action="append", required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    entries: dict[Path, dict[str, str]] = {}
    for database in arguments.database:
        for entry in json.loads(database.read_text()):
            entries.setdefault(Path(entry["file"]).resolve(), entry)
    if unbuilt := [str(source) for source in arguments.sources if source.resolve() not in entries]:
        sys.exit(f"no build compiles {', '.join(unbuilt)}")

    def check(source: Path) -> bool:
        return passes(arguments.clang_tidy, arguments.cache, source, entries[source.resolve()])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, arguments.sources))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
