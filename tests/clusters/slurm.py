"""A real Slurm on the two hosts, from Debian's slurmctld, slurmd, slurm-client, munge and libpmix-dev."""

import json
import os
import shutil
import sys

import pytest
from conftest import NAMES, hosts_by_rank, wait_until
from driver import BIN, ROOT, read_report, write_suite
from standin import Gpus

CONFIG = """
ClusterName=isograd
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
TmpFS=/dev/shm
MailProg=/bin/true
GresTypes=gpu
NodeName=node[1-2] CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm(hosts):
    assert shutil.which("slurmctld"), "apt-get install slurmctld slurmd slurm-client munge libpmix-dev"
    folder = hosts.folder
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # Any device files will do for Slurm to hand out.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/full\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    hosts.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}"}
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    commands = [("node1", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]
    commands += [("node1", "slurmctld", "-D"), *((name, "slurmd", "-D") for name in NAMES)]
    daemons = []
    try:
        with (folder / "daemons.log").open("w") as log:
            for command in commands:
                daemons.append(hosts.spawn(*command, stdout=log))
                wait_until((folder / "munge.socket").exists, "munge is up")
        idle = "sh -c 'sinfo --noheader --Node --states=idle --format=%t 2>&1 || true'"
        wait_until(lambda: hosts.do("node1", idle).split() == ["idle", "idle"], f"Slurm is up; see {log.name}")
        yield hosts
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_the_sbatch_template_runs_the_smoke_suite_and_gates_the_nights_after(slurm, tmp_path):
    # This cluster has no eight GPUs to ask for.
    template = (ROOT / "templates/nightly.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", "")
    (tmp_path / "nightly.sbatch").write_text(template)

    def night(suite, status):
        job = slurm.spawn("node1", "sbatch", "--wait", "--output=night.log", "nightly.sbatch", suite, cwd=tmp_path)
        said = job.communicate(timeout=1800)[0]
        assert job.returncode == status, said + (tmp_path / "night.log").read_text()
        return max((tmp_path / "runs").iterdir())

    def gate(folder):
        assert (folder / "comparison.html").exists()
        return json.loads((folder / "comparison.json").read_text())["cases"]

    # It has nothing to be compared with.
    first = night("smoke", 3)
    report = read_report(first)
    assert report["summary"]["pass"] == 18
    assert report["environment"]["launcher"] == "mpiexec in a Slurm allocation"
    assert {tuple(dict.fromkeys(hosts_by_rank(case))) for case in report["cases"] if case["world_size"] > 1} == {NAMES}

    # Its one case passes, so only the gate can fail the job.
    second = night(write_suite(tmp_path, [{"model": "mlp-tiny"}]), 1)
    assert read_report(second)["summary"]["exit_status"] == 0
    assert [finding["code"] for case in gate(second) for finding in case["findings"]] == ["new"] + ["vanished"] * 18


@pytest.mark.parametrize("engine", ["native", "pytorch"])
def test_srun_starts_the_ranks(slurm, tmp_path, engine):
    launcher = f"srun --mpi={'pmi2' if os.environ.get('ISOGRAD_MPI') == 'mpich' else 'pmix'}"
    arguments = ("--layout", "pp=2,ddp=2", "--engine", engine, "--launcher", launcher)
    done = slurm.run(tmp_path, "run", *arguments, before=("salloc", "--nodes=2", "--ntasks-per-node=2"))
    assert done.status == 0, done.output
    assert hosts_by_rank(done.cases[0]) == ["node1", "node1", "node2", "node2"]


def test_verify_in_an_allocation(slurm, tmp_path):
    done = slurm.run(tmp_path, "verify", "-n", 2, ROOT / "examples/ddp.py", before=("salloc", "--nodes=2"))
    assert done.status == 0, done.output
    assert hosts_by_rank(done.cases[0]) == list(NAMES)


@pytest.mark.parametrize(("script", "status"), [("ddp.py", 0), ("ddp_mistake.py", 1)])
def test_verify_takes_an_srun_command(slurm, tmp_path, script, status):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1"
    command = ("srun", "sh", "-c", f'GLOO_SOCKET_IFNAME=eth0 {torchrun} "$0"', ROOT / "examples" / script)
    done = slurm.run(tmp_path, "verify", "--", *command, before=("salloc", "--nodes=2"))
    assert done.status == status, done.output
    assert hosts_by_rank(done.cases[0]) == list(NAMES)


@pytest.mark.parametrize("each_host", [False, True])
def test_audit_runs_around_srun_and_under_it(slurm, tmp_path, each_host):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1"
    script = ROOT / "tests/audit/long_job.py"
    job = ("sh", "-c", f'GLOO_SOCKET_IFNAME=eth0 {torchrun} "$0" --steps 200 --since 50 --mistake bypasses', script)
    audit = (BIN / "isograd", "audit", "--out", tmp_path / "out", "--")
    process = slurm.spawn("node1", "salloc", "--nodes=2", *(("srun", *audit) if each_host else (*audit, "srun")), *job)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == (0 if each_host else 1), output
    slurm.do("node1", f"{BIN}/isograd report {tmp_path}/out --out {tmp_path}/all")
    [case] = read_report(tmp_path / "all")["cases"]
    assert (case["findings"][0]["code"], hosts_by_rank(case)) == ("replicas-differ", list(NAMES))


def test_gpus_per_task_does_not_leave_a_node_one_gpu(slurm, tmp_path):
    job = ("sbatch", "--wait", "--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1", "--wrap")
    command = f"isograd run --layout ddp=4 --out {tmp_path}/out"
    assert slurm.spawn("node1", *job, command, env=Gpus(tmp_path, 2).env, cwd=tmp_path).wait(300) == 0
    links = read_report(tmp_path / "out")["environment"]["topology"]["gpu_links"]
    assert [len(links[name]["gpus"]) for name in NAMES] == [2, 2]


def test_a_fixed_task_count_is_an_error(slurm, tmp_path):
    process = slurm.begin(tmp_path, "run", "--layout", "ddp=2", "--launcher", "srun -n 3", before=("salloc", "-n", "3"))
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 3
    assert "the launcher started 3 ranks, but 2 were asked for" in output
