"""An audit from outside: it harms no job, follows restarts and hosts, and speaks while the job runs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from driver import BIN, check, isograd, read_report, run, torchrun
from jobs import ENV, HERE, audit, codes, command_of

JOB = "long_job.py --steps 80 --pause 0.03"


def weights_in(output):
    [digest] = (line for line in output.splitlines() if len(line) == 64 and " " not in line)
    return digest


@pytest.fixture(scope="module")
def own_weights():
    return weights_in(subprocess.check_output(command_of(JOB), text=True, env=os.environ | ENV))


def test_the_jobs_numbers_and_output_are_its_own(tmp_path, own_weights):
    figures = tmp_path / "job.prom"
    done = isograd(
        "audit", "--out", tmp_path, "--overhead=90%", "--prometheus", figures, "--", *command_of(JOB), env=ENV
    )
    [case] = read_report(tmp_path)["cases"]
    assert (done.returncode, done.stdout) == (0, f"{own_weights}\n")
    assert (case["audit"]["steps"], case["audit"]["checked_steps"] > 30, case["metrics"]["samples_per_step"]) == (
        80,
        True,
        16,
    )
    assert 'isograd_steps{case="script.fork_ranks.audit"} 80' in figures.read_text().splitlines()
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(".")]


@pytest.mark.parametrize(
    ("harm", "code", "said"), [("kill-judge", "judge-failed", "signal 9"), ("raise", "not-checked", "rank 1")]
)
def test_training_goes_on_without_the_judge_or_a_hook(tmp_path, own_weights, harm, code, said):
    # The broken hook runs only in a checked step.
    result = audit(tmp_path, f"{JOB} --harm {harm} --harmed {tmp_path}", "--overhead=90%")
    assert (result.status, codes(result), weights_in(result.output)) == (3, [code], own_weights)
    assert said in result.cases[0]["findings"][0]["message"]


@pytest.mark.parametrize(("harm", "status"), [("lose-a-check", 0), ("lose-all-checks", 3)])
def test_after_lost_records_a_pass_needs_a_later_checked_step(tmp_path, harm, status):
    result = audit(tmp_path, f"{JOB} --harm {harm}", "--overhead=90%")
    assert (result.status, "not-checked" in codes(result, warnings=status == 0)) == (status, True)


def test_training_goes_on_with_a_full_disk(tmp_path, own_weights):
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m none "$0" && "$@"; status=$?; cp "$0/report.json" "$0/.."; exit $status'
    words = [BIN / "isograd", "audit", "--out", disk, "--", *command_of(f"{JOB} --harm fill-disk --harmed {disk}")]
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, disk, *words], capture_output=True, text=True, env=os.environ | ENV
    )
    if "unshare:" in done.stderr or "mount:" in done.stderr:
        pytest.skip("this machine allows no mount of our own")
    assert (done.returncode, weights_in(done.stdout)) == (3, own_weights)
    assert "the disk has been full" in read_report(tmp_path)["cases"][0]["findings"][0]["message"]


def test_input_signals_and_a_failing_status_pass_through(tmp_path):
    job = "trap 'exit 42' USR1; read word; echo $word; while :; do sleep 0.05; done"
    words = [BIN / "isograd", "audit", "--out", tmp_path, "--", "sh", "-c", job]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        process.stdin.write("ready\n")
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 42
    assert read_report(tmp_path)["cases"][0]["audit"]["job_status"] == 42


def test_a_job_in_which_nothing_is_checked_has_no_verdict(tmp_path):
    result = run(tmp_path, "--", "true", command="audit")
    assert (result.status, codes(result)) == (3, ["no-step"])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--overhead", "2", "--", "true"], "write 0.1 or 10%"),
        (["--accept", "replica-differ", "--", "true"], 'did you mean "replicas-differ"'),
        (["--resumes", "nowhere", "--", "true"], "has no audit.state"),
        (["--", "train.py"], "such as python train.py"),
        (["--", "no-such-program"], "cannot start no-such-program"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_report(tmp_path, words, said):
    done = isograd("audit", "--out", tmp_path, *words)
    assert (done.returncode, said in done.stderr, (tmp_path / "report.json").exists()) == (2, True, False)


def test_a_finding_is_printed_and_saved_while_the_job_runs_and_a_killed_audit_leaves_the_job(tmp_path):
    words = [
        BIN / "isograd",
        "audit",
        "--out",
        tmp_path,
        "--",
        *command_of("long_job.py --steps 150 --pause 0.03 --mistake bypasses"),
    ]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | ENV
    ) as process:
        assert any("replicas-differ" in line for line in process.stderr)
        while (case := read_report(tmp_path)["cases"][0])["status"] != "fail":
            time.sleep(0.05)
        process.kill()
        assert (case["audit"]["job_status"], len(weights_in(process.stdout.read()))) == (None, 64)


def test_accept_makes_a_finding_a_warning_and_stop_on_finding_ends_the_job(tmp_path):
    result = audit(tmp_path / "a", "loaders.py --mistake no-sampler", "--accept", "repeated-samples")
    assert (result.status, codes(result, warnings=True)) == (0, ["repeated-samples"])
    result = audit(tmp_path / "b", "long_job.py --steps 1000000 --mistake nan", "--stop-on-finding")
    assert (result.status, codes(result)) == (1, ["non-finite"])


def test_a_hang_gives_each_ranks_line_and_pending_collective(tmp_path):
    result = audit(tmp_path, "long_job.py --since 5 --mistake hangs", "--timeout", 3, "--stop-on-finding")
    finding = result.cases[0]["findings"][0]
    assert (result.status, finding["code"], finding["ranks"]) == (3, "hang", [1])
    assert all(
        words in finding["details"] for words in ("rank 0: waiting in all_reduce", "rank 1: in no call", "long_job.py:")
    )


def test_a_slow_loader_is_the_reason_for_a_slow_rank(tmp_path):
    found = {f["code"]: f for f in audit(tmp_path, "long_job.py --steps 25 --mistake slow-loader").cases[0]["findings"]}
    assert (found["waits-for-data"]["ranks"], found["straggler"]["ranks"]) == ([1], [1])
    assert "data loader" in found["straggler"]["message"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    assert audit(folder / "out", f"long_job.py --steps 44 --save 40 --checkpoint {folder}/40.pt").status == 0
    return folder


@pytest.mark.parametrize(
    ("line", "found", "said"),
    [
        ("-n 3 long_job.py", [], ""),
        ("long_job.py --mistake forgets-optimizer", ["resume-mismatch"], "has no exp_avg"),
        ("long_job.py --mistake loads-some", ["resume-mismatch"], "passes over keys"),
        ("long_job.py --mistake loader-restarts", ["loader-restarts"], "twice"),
    ],
)
def test_a_resume_is_held_to_the_earlier_audits_save(tmp_path, saved, line, found, said):
    result = audit(tmp_path, f"{line} --steps 50 --checkpoint {saved}/40.pt", "--resumes", saved / "out")
    [case] = result.cases
    assert (codes(result) + codes(result, warnings=True), check(case, "resume")["status"] == "pass") == (
        found,
        not found,
    )
    assert all(said in finding["message"] for finding in case["findings"] if finding["code"] in found)


def test_a_requeued_job_continues_its_own_folder(tmp_path):
    line = f"long_job.py --save 8 --checkpoint {tmp_path}/8.pt"
    assert audit(tmp_path / "out", f"{line} --mistake never-zeroes").status == 1
    result = audit(tmp_path / "out", line, env={"SLURM_RESTART_COUNT": "1"})
    assert (codes(result), check(result.cases[0], "resume")["status"]) == (["gradients-kept"], "pass")


def test_an_elastic_restart_is_followed(tmp_path):
    job = [HERE / "long_job.py", "--steps=30", "--save=10", "--dies=15", f"--checkpoint={tmp_path}/10.pt"]
    words = ["--", *torchrun(), "--nproc-per-node=1", "--max-restarts=1", *job, "--mistake=forgets-optimizer"]
    result = run(tmp_path / "out", *words, command="audit", env=ENV)
    assert (result.status, codes(result), result.cases[0]["audit"]["launches"]) == (1, ["resume-mismatch"], 2)


def test_hosts_with_no_shared_folder_are_checked_together_by_report(tmp_path):
    port = torchrun()[-1].partition("=")[2]
    job = [sys.executable, "-B", HERE / "long_job.py", "--steps=40", "--since=1", "--mistake=bypasses"]
    env = os.environ | ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    hosts = [
        subprocess.Popen([BIN / "isograd", "audit", "--out", tmp_path / rank, "--", *job], env=env | {"RANK": rank})
        for rank in "01"
    ]
    assert [host.wait(300) for host in hosts] == [0, 0]
    folders = [next(tmp_path.glob(f"{rank}/**/report.json")).parent for rank in "01"]
    assert check(read_report(folders[0])["cases"][0], "reduction")["status"] == "not_run"
    assert isograd("report", *folders, "--out", tmp_path / "all").returncode == 0
    [case] = read_report(tmp_path / "all")["cases"]
    assert (case["status"], case["findings"][0]["code"], len(case["ranks"])) == ("fail", "replicas-differ", 2)


def test_a_rank_that_the_command_started_and_that_writes_nothing_leaves_no_verdict(tmp_path):
    job = f'[ $RANK = 0 ] || unset ISOGRAD_AUDIT; exec "{sys.executable}" -B "{HERE}/long_job.py" --steps=5'
    result = run(tmp_path, "--", *torchrun(), "--nproc-per-node=2", "--no-python", "sh", "-c", job, command="audit")
    assert (result.status, codes(result)) == (3, ["not-checked"])
    assert "only 1 wrote" in result.cases[0]["findings"][0]["message"]


def test_compare_takes_two_ways_to_launch_one_job(tmp_path):
    job = [HERE / "long_job.py", "--steps=20"]
    for ranks in (1, 2):
        words = ["--", *torchrun(), f"--nproc-per-node={ranks}", *job]
        assert run(tmp_path / str(ranks), *words, command="audit", env=ENV).status == 0
    [case] = json.loads(isograd("compare", tmp_path / "1", tmp_path / "2", "--format", "json").stdout)["cases"]
    assert (
        len({side["workload"] for side in case["runs"]}),
        all(side["tokens_per_second"] for side in case["runs"]),
    ) == (1, True)
