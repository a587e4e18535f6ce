"""One rank of a launch, which runs a case's script as torchrun would."""

import os
import subprocess
import sys
import time

from isograd.reproducer.script import MARK, Script, why_no_script
from isograd.runtime.launch import Launch
from isograd.trace.files import Json, read_json

HUNG = "it hangs"


def _run(launch: Launch, script: Script, name: str) -> str | None:
    """How it fails, on this rank."""
    host, port = launch.agree_on_address(name)
    if launch.rank >= script.world:
        return None
    path, log = (launch.folder / f"{name}-{launch.rank}.{suffix}" for suffix in ("py", "txt"))
    path.write_text(script.text())
    rank = {"RANK": launch.rank, "LOCAL_RANK": launch.local_rank, "WORLD_SIZE": script.world}
    variables = {key: str(value) for key, value in (rank | {"MASTER_ADDR": host, "MASTER_PORT": port}).items()}
    # Imports and compilation count too, since the script gives no sign of its progress.
    deadline = time.monotonic() + 30 + script.case.timeout
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, path], env=os.environ | variables, stdout=output, stderr=output)
    while process.poll() is None and time.monotonic() < deadline and not launch.has(f"done-{name}-failed"):
        launch.flight.progress()
        time.sleep(0.05)
    if process.poll() is None:
        process.kill()
        process.wait()
        return None if launch.has(f"done-{name}-failed") else HUNG
    if process.returncode == 0 or launch.has(f"done-{name}-failed"):
        return None
    (launch.folder / f"done-{name}-failed").touch()
    errors = [line.partition("]: ")[2] or line for line in log.read_text(errors="replace").splitlines()]
    return next((line for line in reversed(errors) if "Error" in line), f"it ends with {process.returncode}")


def _failure(launch: Launch, script: Script, name: str) -> str | None:
    """Of all ranks. A failed check comes first, since the others then lose their peer."""
    launch.done(f"{name}-{launch.rank}", {"failure": _run(launch, script, name)})
    names = [f"done-{name}-{rank}" for rank in range(launch.world_size)]
    while not launch.has(*names):
        launch.flight.progress()
        time.sleep(0.05)
    failures: list[str] = [own for name in names if (own := read_json(launch.folder / name)["failure"])]
    return min(failures, key=lambda own: not _is_check(own), default=None)


def _is_check(failure: str) -> bool:
    return failure.startswith(f"AssertionError: {MARK}")


def _shows(script: Script, failure: str) -> bool:
    if script.compares or script.leaks:
        return _is_check(failure)
    return (failure == HUNG) == (script.symptom == "standstill")


def _answer(launch: Launch) -> Json:
    job = launch.job
    if reason := why_no_script(job):
        return {"script": None, "note": f"There is no script, since {reason}."}
    script = Script(job["case"], job)
    attempts = (_failure(launch, script, f"script-{number}") for number in range(job["tries"]))
    failure = next(filter(None, attempts), None)
    if failure is None or not _shows(script, failure):
        return {"script": None, "note": f"There is no script: a plain one does not show it ({failure or 'it passes'})."}
    note = f"This script shows it with PyTorch alone ({failure})."
    for ingredient, case in job["controls"]:
        if (control := Script(case, job)).body() == script.body():
            continue
        if failure := _failure(launch, control, "control"):
            note = f"There is no script: a plain one fails without {ingredient} too, where the case passes ({failure})."
            return {"script": None, "note": note}
        return {"script": script.text(), "note": f"{note} Without {ingredient}, it passes."}
    return {"script": script.text(), "note": note}


def main(folder: str) -> None:
    launch = Launch(folder)
    answer = _answer(launch)
    if launch.rank == 0:
        launch.done(0, answer)
