"""Host lists and launchers of the user's own, on this host. tests/clusters has those that need two."""

import json
import shlex
import shutil

import pytest
from driver import ROOT, findings, isograd, run, run_cases, write_suite
from standin import Gpus

MPIEXEC = shlex.quote(shutil.which("mpiexec"))
OWN = ("--launcher", f"{MPIEXEC} --oversubscribe --bind-to none")
BARE = f"{OWN[1]} -n {{n}} env --unset=OMP_NUM_THREADS --unset=GLOO_SOCKET_IFNAME --chdir=/"
HERE = ("--hosts", "localhost")
TINY = {"model": "mlp-tiny", "seq_len": 8, "layout": "ddp=2"}
SECRET = "open-sesame"


@pytest.fixture(scope="module")
def both_engines(tmp_path_factory):
    env = {"NCCL_PLUGIN_TOKEN": SECRET, "OMPI_MCA_plugin_password": SECRET, "OMPI_MCA_plugin_mode": "shown"}
    return run_cases(tmp_path_factory.mktemp("bare"), [TINY, TINY | {"engine": "pytorch"}], "--launcher", BARE, env=env)


def test_a_launcher_with_a_bare_environment_runs_both_engines(both_engines):
    assert both_engines.status == 0, both_engines.output
    assert shlex.split(both_engines.cases[0]["reproduce"])[-2:] == ["--launcher", BARE]


def test_a_report_holds_no_credential_in_any_letter_case(both_engines):
    variables = both_engines.report["environment"]["variables"]
    assert [name for name in variables if "plugin" in name.lower()] == ["OMPI_MCA_plugin_mode"]
    assert SECRET not in json.dumps(both_engines.report)


def test_hangs_and_mismatches_are_explained_from_relayed_records(tmp_path):
    done = run(tmp_path, "faults", "--filter", "*inject-@(skipped-collective|send-before-receive)*", *HERE)
    assert (done.status, len(done.cases)) == (0, 2), done.output
    assert "deadlock" in findings(done.cases[1])["hang"]["message"]


def test_another_world_size_than_the_widest_is_an_error_before_the_run(tmp_path):
    done = isograd("run", "--layout", "ddp=2", "--launcher", f"{OWN[1]} -np 3", "--out", tmp_path / "out")
    assert done.returncode == 3
    assert "world-size-mismatch: the launcher started 3 ranks, but 2 were asked for" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_another_world_size_than_a_smaller_cases_is_that_cases_error(tmp_path):
    done = run_cases(tmp_path, [TINY, TINY | {"layout": "single"}], "--launcher", f"{OWN[1]} -np 2")
    assert [(case["status"], list(findings(case))) for case in done.cases] == [
        ("pass", []),
        ("error", ["world-size-mismatch"]),
    ]


@pytest.mark.parametrize(
    ("launcher", "status", "message"),
    [
        ("no-such-launcher", 3, "cannot start no-such-launcher"),
        ("env X={n}", 3, "did not say which rank"),
        ("true", 3, "exited with status 0 before the ranks were done"),
        ("""sh -c 'export PMIX_RANK=0; "$@" & "$@"; wait' {n}""", 3, "two processes as rank 0"),
        ("'open", 2, "is no command"),
    ],
)
def test_a_launcher_that_does_not_start_the_ranks_is_named(tmp_path, launcher, status, message):
    done = isograd("run", "--layout", "ddp=2", "--launcher", launcher, "--out", tmp_path / "out")
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_allocated_gpus_with_no_rank_are_a_finding_and_their_links_are_recorded(tmp_path):
    gpus = Gpus(tmp_path, 4)
    for index in range(4):
        gpus.set(index, island=min(index, 1), socket=index // 2)
    allocation = {"SLURM_JOB_NODELIST": "localhost", "CUDA_VISIBLE_DEVICES": "0,1,2"}
    done = run_cases(tmp_path, [TINY, TINY | {"layout": "single"}], env=gpus.under_ranks(0, 1) | allocation)
    idle = findings(done.cases[0])["idle-gpus"]
    assert (done.status, idle["warning"], findings(done.cases[1])) == (0, True, {})
    assert idle["message"].startswith("1 of the 3 GPUs")
    assert idle["details"].endswith(": GPU-2a")
    (host,) = done.report["environment"]["topology"]["gpu_links"].values()
    assert host["links"] == [["X", "PHB", "SYS"], ["PHB", "X", "NVLink"], ["SYS", "NVLink", "X"]]


def test_ranks_piled_on_one_gpu_beside_an_idle_one_fail_but_only_in_an_allocation(tmp_path):
    suite, env = write_suite(tmp_path, [TINY]), Gpus(tmp_path, 2).under_ranks(0)
    done = run(tmp_path / "allocated", suite, *HERE, env=env)
    assert (done.status, list(findings(done.cases[0]))) == (1, ["idle-gpus"])
    assert run(tmp_path / "plain", suite, env=env).status == 0


def test_verify_carries_the_environment_and_reports_a_fall_back_to_sockets(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import os, runpy, sys
assert os.environ["MY_SETTING"] == "on" and "MY_TOKEN" not in os.environ and os.getcwd() == {str(tmp_path)!r}
with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
    print("a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0", file=log)
sys.path.insert(0, {str(ROOT / "examples")!r})
runpy.run_path({str(ROOT / "examples/ddp.py")!r}, run_name="__main__")
""")
    bare = f"{OWN[1]} -n {{n}} env --unset=MY_SETTING --unset=MY_TOKEN --chdir=/"
    env = {"MY_SETTING": "on", "MY_TOKEN": "secret", "NCCL_DEBUG": "WARN"}
    done = run(tmp_path / "out", "-n", 2, "--launcher", bare, "train.py", command="verify", env=env, cwd=tmp_path)
    assert done.status == 0, done.output
    assert done.report["environment"]["transports"] == done.cases[0]["transports"] == ["NET/Socket"]
    assert findings(done.cases[0])["socket-transport"]["warning"]
