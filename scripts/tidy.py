"""Runs clang-tidy on sources in parallel, and skips those that passed before with the same inputs."""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Entry = dict[str, str]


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


def sources_of(entry: Entry) -> list[Path]:
    """The build compiles a folder's sources as one unit, which includes them."""
    path = Path(entry["file"])
    included = re.findall(r'^#include "(.+\.cpp)"', path.read_text(), re.MULTILINE)
    return [Path(source).resolve() for source in included or [path]]


def stamp_name(tool: str, entry: Entry) -> str:
    # The checkout's own path is left out, so that a fresh clone finds the same results.
    portable = [flag for flag in clang_flags(entry["command"]) if not flag.startswith("-I")]
    texts: dict[Path, str] = {}
    for source in sources_of(entry):
        with_project_headers(source, texts)
    inputs = [tool, portable, Path(".clang-tidy").read_text(), *texts.values()]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def precompile(clang: str, database: list[Entry], header: str, folder: Path) -> list[str]:
    """Clang's own form of one of the build's precompiled headers, which halves clang-tidy's time."""
    [entry] = (entry for entry in database if entry["file"] == f"{header}.cxx")
    out = folder / hashlib.sha256(header.encode()).hexdigest()
    flags = ["-w", "-x", "c++-header", "-fpch-instantiate-templates", *clang_flags(entry["command"])]
    subprocess.run([clang, *flags, header, "-o", out], check=True)
    return ["-include-pch", str(out)]


def header_of(entry: Entry) -> str:
    words = shlex.split(entry["command"])
    return words[words.index("-include") + 1] if "-include" in words else ""


def passes(tool: str, stamp: Path, entry: Entry, precompiled: list[str]) -> bool:
    flags = [*clang_flags(entry["command"]), *precompiled]
    command = [tool, "--quiet", "--config-file=.clang-tidy", entry["file"], "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 0:
        stamp.touch()
    else:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", required=True)
    parser.add_argument("--clang-tidy", required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--database", type=Path, action="append", required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    database = [entry for path in arguments.database for entry in json.loads(path.read_text())]
    entries = {source: entry for entry in reversed(database) for source in sources_of(entry)}
    if unbuilt := [str(source) for source in arguments.sources if source.resolve() not in entries]:
        sys.exit(f"no build compiles {', '.join(unbuilt)}")

    tool = arguments.clang_tidy
    units = {entry["file"]: entry for entry in (entries[source.resolve()] for source in arguments.sources)}
    stamps = ((arguments.cache / stamp_name(tool, entry), entry) for entry in units.values())
    pending = [(stamp, entry) for stamp, entry in stamps if not stamp.exists()]
    headers = list({header for _, entry in pending if (header := header_of(entry))})
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        made = pool.map(lambda header: precompile(arguments.clang, database, header, Path(folder)), headers)
        flags = dict(zip(headers, made, strict=True))
        jobs = [pool.submit(passes, tool, stamp, entry, flags.get(header_of(entry), [])) for stamp, entry in pending]
        failed = sum(not job.result() for job in jobs)
    print(f"clang-tidy: {len(units) - failed} of {len(units)} units, with {len(arguments.sources)} files, are clean")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
