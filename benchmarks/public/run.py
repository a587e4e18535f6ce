"""`isograd verify` on the public training scripts of scripts.toml, which it fetches into a folder of their own."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import Any

import tomllib

HERE = Path(__file__).resolve().parent
TABLE = tomllib.loads((HERE / "scripts.toml").read_text(encoding="utf-8"))
# Launchers listen on every interface, and some scripts would download. Ending the namespace ends all its processes.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
ISOLATED += ['ip link set lo up && "$@"', "sh"]
Keys = dict[str, Any]


@contextmanager
def once(folder: Path) -> Iterator[bool]:
    """Gives whether the folder is still to be made."""
    mark = folder.with_name(f"{folder.name}.ready")
    yield not mark.exists()
    mark.touch()


def set_up(work: Path, origin: str) -> None:
    python = work / "env/bin/python"
    with once(work / "env") as is_new:
        if is_new:
            subprocess.run([sys.executable, "-m", "venv", work / "env"], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *TABLE["packages"].split()], check=True)
    with once(work / "data") as is_new:
        if is_new:
            subprocess.run([python, HERE / "stand_ins.py", work / "data"], check=True)
    for name, commit in TABLE["repositories"].items():
        if not (folder := work / "sources" / name).exists():
            address = origin.format(*name.split("/"))
            subprocess.run(
                ["git", "clone", "--quiet", "--no-checkout", "--filter=blob:none", address, folder], check=True
            )
            patterns = ["*.py", "*.yaml", "!/tests/", "!/src/"]
            subprocess.run(["git", "-C", folder, "sparse-checkout", "set", "--no-cone", *patterns], check=True)
            subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)


class Job:
    def __init__(self, work: Path, name: str, script: Keys, device: str) -> None:
        self.options = ["--share-devices"] * (device == "cuda")
        self.out, self.script = work / "results" / name, script
        self.folder = work / "sources" / script.get("folder", "empty")
        self.folder.mkdir(exist_ok=True)
        for place, made in script.get("data", {}).items():
            shutil.copytree(work / "data" / made, self.folder / place, dirs_exist_ok=True)
        self.variables = os.environ | {"PATH": f"{work}/env/bin:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
        self.variables |= {"HF_HOME": str(work / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if "packages" in script:
            with once(overlay := work / f"packages-{name}") as is_new:
                pip = [f"{work}/env/bin/pip", "install", "--quiet", "--no-deps", f"--target={overlay}"]
                if is_new:
                    subprocess.run([*pip, *script["packages"].split()], check=True)
            self.variables["PYTHONPATH"] = str(overlay)
        self._words = {
            "DATA": shlex.quote(str(work / "data")),
            "DEVICE": device,
            "TORCHRUN": "torchrun --nproc-per-node 2",
        }
        self._words["ACCELERATE"] = "accelerate launch --multi_gpu --num_processes 2"
        self.command = self._filled(script["command"])

    def _filled(self, text: str) -> str:
        return Template(" ".join(text.split())).substitute(self._words)

    def verify(self, label: str, command: str) -> Keys:
        out = self.out / label
        out.mkdir(parents=True, exist_ok=True)
        with (self.out / f"{label}.log").open("w") as log:
            words = [*ISOLATED, "isograd", "verify", "--overwrite", "--out", str(out), *self.options]
            words += ["--", *shlex.split(command)]
            started = time.monotonic()
            subprocess.run(words, cwd=self.folder, env=self.variables, stdout=log, stderr=log, check=False)
        cases = json.loads((out / "report.json").read_text())["cases"] or [{"status": "stopped", "findings": []}]
        codes = [finding["code"] for finding in cases[0]["findings"] if not finding["warning"]]
        return {"got": "+".join(codes) or cases[0]["status"], "seconds": time.monotonic() - started}

    def verify_mistake(self) -> Keys:
        mistake = self.script["mistake"]
        if "file" not in mistake:
            return self.verify(
                "mistake", f"{self.command.replace(mistake.get('drop', ''), '')} {mistake.get('add', '')}"
            )
        path = self.folder / mistake["file"]
        sound = path.read_text(encoding="utf-8")
        wrong, count = re.subn(mistake["find"], mistake["put"], sound)
        if count == 0:
            raise ValueError(f"{path} has no {mistake['find']}")
        try:
            path.write_text(wrong, encoding="utf-8")
            return self.verify("mistake", self.command)
        finally:
            path.write_text(sound, encoding="utf-8")

    def _alongside(self) -> dict[str, str]:
        """Variables with which each interpreter runs alongside.py first."""
        self.out.mkdir(parents=True, exist_ok=True)
        (self.out / "sitecustomize.py").write_text((HERE / "alongside.py").read_text())
        paths = [self.out, HERE.parents[1] / "harness/python", self.variables.get("PYTHONPATH")]
        variables = {"PYTHONPATH": ":".join(map(str, filter(None, paths))), "PYTHONDONTWRITEBYTECODE": "1"}
        return self.variables | variables | ({"CLAIMS_GPUS": "1"} if self.script.get("wants_gpus") else {})

    @contextmanager
    def _tidying(self) -> Iterator[None]:
        before = set(self.folder.iterdir())
        yield
        for path in set(self.folder.iterdir()) - before:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def audit(self) -> str:
        variables, out = self._alongside(), self.out / "audit"
        words = [*ISOLATED, "isograd", "audit", "--overwrite", "--out", str(out), "--"]
        words += shlex.split(f"{self.command} {self._filled(self.script['audit'])}")
        with self._tidying(), (self.out / "audit.log").open("w") as log:
            subprocess.run(words, cwd=self.folder, env=variables, stdout=log, stderr=log, check=False)
        [case] = json.loads((out / "report.json").read_text())["cases"]
        codes = [finding["code"] + " (a warning)" * finding["warning"] for finding in case["findings"]]
        ran = " ".join(check["name"] for check in case["checks"] if check["status"] != "not_run")
        steps = f"{case['audit']['checked_steps']} of {case['audit']['steps']} steps"
        return f"{', '.join([case['status'], *codes])}; {steps}; {ran}"

    def seconds_alone(self) -> float | None:
        """To its third step, with nothing recorded. None if it does not get there."""
        (mark := self.out / "third-step").unlink(missing_ok=True)
        variables = self._alongside() | {"STOPWATCH": str(mark)}
        started = time.monotonic()
        with self._tidying(), (self.out / "alone.log").open("w") as log:
            words = [*ISOLATED, *shlex.split(self.command)]
            job = subprocess.Popen(words, cwd=self.folder, env=variables, stdout=log, stderr=log)
            while job.poll() is None and not mark.exists():
                time.sleep(0.02)
            seconds = time.monotonic() - started
            job.kill()
            job.wait()
        return seconds if mark.exists() else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder outside the checkout, with 12 GB free")
    parser.add_argument("names", nargs="*", help="of the scripts; all by default")
    parser.add_argument("--mistakes", action="store_true", help="plant each script's mistake")
    parser.add_argument("--audit", action="store_true", help="audit the sound ones for two epochs, or 300 steps")
    parser.add_argument("--time", action="store_true", help="also time each passing job without isograd")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="ranks share the GPUs that there are")
    parser.add_argument("--origin", default="https://github.com/{}/{}", help="of the repositories, by owner and name")
    options = parser.parse_intermixed_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    set_up(work, options.origin)
    misses = 0
    for name in options.names or TABLE["scripts"]:
        script = TABLE["scripts"][name]
        if options.mistakes and "mistake" not in script:
            continue
        job = Job(work, name, script, options.device)
        if options.audit:
            if "audit" in script:
                misses += not (outcome := job.audit()).startswith(script.get("audit_expect", "pass"))
                print(f"{name:22} {outcome}", flush=True)
            continue
        result = job.verify_mistake() if options.mistakes else job.verify("sound", job.command)
        wanted = (script["mistake"] if options.mistakes else script)["expect"]
        # A planted mistake comes first, before any difference that the script has as it is.
        is_right = (result["got"].split("+")[0] if options.mistakes else result["got"]) in wanted.split("|")
        misses += not is_right
        alone = job.seconds_alone() if options.time and result["got"] == "pass" else None
        ratio = f"{result['seconds'] / alone:5.1f} times the job's {alone:.0f} s" if alone else ""
        verdict = result["got"] if is_right else f"{result['got']}, NOT {wanted}"
        print(f"{name:22} {verdict:48} {result['seconds']:4.0f} s {ratio}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
