"""The CI templates' own commands, night after night, with the services' artifacts and caches as folders."""

import os
import re
import shutil
import subprocess

import pytest
import yaml
from driver import BIN, ROOT, write_suite


class Service:
    def __init__(self, folder):
        self.folder, self.id, self.cases, self.reason = folder, 0, 3, ""
        self.work, self.cache, self.artifacts = (folder / name for name in ("work", "cache", "artifacts"))
        self.work.mkdir()

    def template(self, name):
        """It keeps so few nights that pruning shows."""
        text, count = re.subn(r"--keep \d+", "--keep 2", (ROOT / "templates" / name).read_text())
        assert count == 1
        return text

    def shell(self, script, **variables):
        # A file of that name comes before the built-in suite. With no times, a busy machine does not matter.
        cases = [{"model": "mlp-tiny", "timed_steps": 0, "steps": 1, "seed": seed} for seed in range(self.cases)]
        write_suite(self.work, cases).rename(self.work / "nightly")
        env = (
            os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | {key: str(value) for key, value in variables.items()}
        )
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=self.work, env=env).returncode

    def night(self, shards=(1, 2)):
        self.id += 1
        shutil.rmtree(self.artifacts, ignore_errors=True)
        for shard in shards:
            self.run(shard)
        return self.gate()


def transfer(source, target):
    if source.exists():
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)


class GitHub(Service):
    def job(self, name, shard=None):
        text = self.template("github-nightly.yml")
        for key, value in {"matrix.shard": shard, "runner.temp": self.folder / "temp"}.items():
            text = text.replace(f"${{{{ {key} }}}}", str(value))
        status = 0
        for step in yaml.safe_load(text)["jobs"][name]["steps"]:
            conditions = {
                None: status == 0,
                "${{ !cancelled() }}": True,
                "${{ inputs.accept }}": status == 0 and self.reason,
            }
            if not conditions[step.get("if")]:
                continue
            if "run" in step:
                variables = {
                    key: {"${{ inputs.accept }}": self.reason}[value] for key, value in step.get("env", {}).items()
                }
                variables |= {"RUNNER_TEMP": self.folder / "temp", "GITHUB_STEP_SUMMARY": self.folder / "summary"}
                status = self.shell(step["run"], GITHUB_RUN_ID=self.id, **variables)
                continue
            path = self.work / step["with"]["path"]
            transfer(
                *{
                    "actions/upload-artifact": (
                        path,
                        self.artifacts / step["with"].get("name", "") if shard else self.folder / "report",
                    ),
                    "actions/download-artifact": (self.artifacts, path),
                    "actions/cache/restore": (self.cache, path),
                    "actions/cache/save": (path, self.cache),
                }[step["uses"].split("@")[0]]
            )
        return status

    def run(self, shard):
        assert self.job("run", shard) == 0

    def gate(self):
        return self.job("compare")


class GitLab(Service):
    def job(self, name, **variables):
        job = yaml.safe_load(self.template("gitlab-nightly.yml"))[name]
        shutil.rmtree(self.work)
        self.work.mkdir()
        cached = [self.work / path for path in job.get("cache", {}).get("paths", [])]
        for path in cached:
            transfer(self.cache, path)
        if "needs" in job and self.artifacts.exists():
            shutil.copytree(self.artifacts, self.work, dirs_exist_ok=True)
        status = self.shell("\n".join(job["script"]), CI_PIPELINE_ID=self.id, ISOGRAD_ACCEPT=self.reason, **variables)
        for path in cached if status == 0 or job["cache"]["when"] == "always" else []:
            transfer(path, self.cache)
        for path in job["artifacts"]["paths"] if "needs" not in job else []:
            shutil.copytree(self.work / path, self.artifacts / path, dirs_exist_ok=True)
        return status

    def run(self, shard):
        assert self.job("isograd-run", CI_NODE_INDEX=shard, CI_NODE_TOTAL=2) == 0

    def gate(self):
        return self.job("isograd-compare")


class Slurm(Service):
    def night(self, shards=(1, 2)):
        self.cache = self.work / "nights"
        (self.work / "nightly.sbatch").write_text(self.template("nightly.sbatch"))
        return self.shell("bash nightly.sbatch" + ("" if shards else " absent"), ISOGRAD_ACCEPT=self.reason)

    gate = night


@pytest.mark.parametrize("kind", [GitHub, GitLab, Slurm])
def test_first_night_retries_pruning_and_acceptance(tmp_path, kind):
    service = kind(tmp_path)
    assert service.night() == 3
    assert service.night() == 0
    assert service.night(shards=[]) != 0
    assert kind is Slurm or service.night(shards=[2]) != 0
    service.cases = 2
    assert [service.night(), service.gate(), service.night(), service.night()] == [1] * 4
    assert len(list(service.cache.iterdir())) == 3
    service.reason = "-1 case; $(touch ran)"
    assert service.night() == 0
    service.reason = ""
    assert service.night() == 0
    assert "-1 case; $(touch ran)" in (service.cache / "accepted.level").read_text()
