"""Starts the scripts of these tests and of verify's under `isograd audit`."""

import shlex
import sys

from driver import ROOT, run

HERE = ROOT / "tests/audit"
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def command_of(line):
    """From a line such as "-n 4 wrapped.py --wrap hsdp". It trains for 12 steps unless it says otherwise."""
    words = shlex.split(line)
    ranks, (script, *rest) = (words[1], words[2:]) if words[0] == "-n" else (2, words)
    path = next(path for folder in (HERE, ROOT / "tests/verify/scripts") if (path := folder / script).exists())
    return [sys.executable, "-B", HERE / "fork_ranks.py", str(ranks), path, "--steps", "12", *rest]


def audit(folder, line, *options, env=None, **more):
    result = run(folder, *options, "--", *command_of(line), command="audit", env=ENV | (env or {}), **more)
    print(result.output)
    return result


def codes(result, warnings=False):
    """Without the warning of a straggler, which a rank rightly gets when other work takes its core."""
    found = result.cases[0]["findings"]
    return [f["code"] for f in found if f["warning"] == warnings and f["code"] != "straggler"]
