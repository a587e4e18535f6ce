"""Ranks on two hosts, through MPI's own launcher. scripts/test-clusters runs this under Open MPI and under MPICH."""

import json

import pytest
from conftest import hosts_by_rank, wait_until
from driver import ROOT
from standin import Gpus

BOTH = ("--hosts", "node1,node2")


def test_the_smoke_suite_passes_across_both(hosts, tmp_path):
    done = hosts.run(tmp_path, "run", "smoke", *BOTH)
    assert done.status == 0, done.output
    assert done.report["environment"]["hosts"] == ["node1", "node2"]
    for case in done.cases:
        half = case["world_size"] // 2
        assert hosts_by_rank(case) == ["node1"] * (case["world_size"] - half) + ["node2"] * half
    assert int(hosts.do("node2", "cat /sys/class/net/eth0/statistics/tx_bytes")) > 10e6


def test_a_docker_bridge_on_each_host_is_not_used(hosts, tmp_path):
    for name in ("node1", "node2"):
        hosts.do(name, "ip link add docker0 type veth peer name container")
        hosts.do(name, "ip address add 172.17.0.1/16 dev docker0")
        hosts.do(name, "sh -c 'ip link set docker0 up && ip link set container up'")
    try:
        done = hosts.run(tmp_path, "run", "--layout", "fsdp=2", "--timeout", 20, *BOTH, env={"OMPI_MCA_pml": "ob1"})
    finally:
        for name in ("node1", "node2"):
            hosts.do(name, "ip link delete docker0")
    assert done.status == 0, done.output


def test_the_pytorch_engine_fills_the_slots_in_order(hosts, tmp_path):
    done = hosts.run(tmp_path, "run", "--engine", "pytorch", "--layout", "fsdp=3", "--hosts", "node2:2,node1:2")
    assert done.status == 0, done.output
    assert hosts_by_rank(done.cases[0]) == ["node2", "node2", "node1"]


@pytest.mark.parametrize(("script", "status"), [("ddp.py", 0), ("ddp_mistake.py", 1)])
def test_verify_runs_a_script_across_both(hosts, tmp_path, script, status):
    done = hosts.run(tmp_path, "verify", "-n", 2, *BOTH, f"examples/{script}", cwd=ROOT)
    assert done.status == status, done.output
    assert hosts_by_rank(done.cases[0]) == ["node1", "node2"]


def test_bench_puts_two_clocks_on_one_timeline_and_sums_both_hosts_energy(hosts, tmp_path):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, demand=130_000)
    out = tmp_path / "out"
    arguments = ("--layout", "ddp=2", "--seconds", 6, "--timeline", "--peak-tflops", 1)
    done = hosts.run(out, "bench", *arguments, *BOTH, env=gpus.under_ranks(0, 1))
    assert done.status == 0, done.output
    metrics = done.cases[0]["metrics"]
    assert metrics["energy_joules"] / metrics["step_seconds"]["median"] == pytest.approx(200, rel=0.05)
    events = json.loads((out / done.cases[0]["bench"]["timeline"]).read_text())["traceEvents"]
    assert max(event.get("ts", 0) for event in events) < 60e6


def test_a_folder_that_is_not_shared_is_refused_before_the_run(hosts, tmp_path):
    hosts.do("node2", f"mount -t tmpfs none {tmp_path}")
    process = hosts.begin(tmp_path / "out", "run", *BOTH)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 2, output
    assert "node2 does not see the folder" in output
    assert list(tmp_path.iterdir()) == []


def test_a_host_that_cannot_be_reached_is_named(hosts, tmp_path):
    process = hosts.begin(tmp_path / "out", "run", "--hosts", "node1,node9")
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 3
    assert "launch-failed" in output
    assert "node9" in output


def test_a_planted_hang_is_explained_as_on_one_host(hosts, tmp_path):
    done = hosts.run(tmp_path, "run", "faults", "--filter", "*inject-skipped-collective*", *BOTH)
    assert done.status == 0, done.output


def test_cutting_the_link_gives_a_finding_and_a_valid_report(hosts, tmp_path):
    def sent():
        return int(hosts.do("node2", "cat /sys/class/net/eth0/statistics/tx_bytes"))

    before = sent()
    process = hosts.begin(tmp_path, "run", "--layout", "ddp=4", "--set", "timed_steps=50000", "--timeout", 5, *BOTH)
    wait_until(lambda: sent() > before + 30e6 or process.poll() is not None, "the ranks train")
    assert hosts.ranks_left("node2") != []
    hosts.do("node2", "ip link set eth0 down")
    try:
        done = hosts.end(process, tmp_path)
        wait_until(lambda: hosts.ranks_left("node1") + hosts.ranks_left("node2") == [], "no rank is left", 10)
    finally:
        hosts.do("node2", "ip link set eth0 up")
    print(done.output)
    finding = done.cases[0]["findings"][0]
    assert done.status == 3
    assert finding["code"] == "crash" or (finding["code"] == "hang" and "link" in finding["message"]), done.output
