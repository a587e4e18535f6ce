"""triage on eight hosts, whose links are really slowed and cut."""

import os

import pytest
from conftest import started

HEALTHY_RUNS = int(os.environ.get("ISOGRAD_HEALTHY_RUNS", "1"))


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    with started(tmp_path_factory.mktemp("hosts"), 8) as cluster:
        yield cluster


def triage(eight, out, *arguments):
    """The ranks by finding, and the hosts to exclude."""
    run = eight.run(out, "triage", "--hosts", "node[1-8]", "--timeout", 8, *arguments)
    [case] = run.cases
    print(run.output)
    found = {finding["code"]: finding["ranks"] for finding in case["findings"] if not finding["warning"]}
    assert run.status == int(bool(found)), run.output
    assert not found or f"--exclude={','.join(case['triage']['exclude'])}" in run.output
    assert not any(eight.ranks_left(name) for name in eight.names)
    return found, case["triage"]["exclude"]


@pytest.mark.parametrize("number", range(HEALTHY_RUNS))
def test_a_healthy_cluster_is_not_blamed(eight, tmp_path, number):
    assert triage(eight, tmp_path, "--seed", number) == ({}, [])


def test_a_corrupting_rank(eight, tmp_path):
    assert triage(eight, tmp_path, "--inject", "bit-flip@2") == ({"corrupt-device": [2]}, ["node3"])


def test_a_slow_rank(eight, tmp_path):
    assert triage(eight, tmp_path, "--inject", "slow-rank") == ({"slow-device": [7]}, ["node8"])


def test_a_slow_cable(eight, tmp_path):
    with eight.slowed("node5", "1gbit"):
        assert triage(eight, tmp_path) == ({"slow-link": [4]}, ["node5"])


def test_a_route_that_is_cut_between_two_hosts(eight, tmp_path):
    with eight.cut_off("node3", "node6"):
        assert triage(eight, tmp_path) == ({"dead-link": [2, 5]}, ["node6"])


def test_a_cable_that_is_pulled(eight, tmp_path):
    with eight.unplugged("node4"):
        assert triage(eight, tmp_path) == ({"dead-host": [3]}, ["node4"])


def test_silent_hosts_cast_no_blame_on_those_after_them(eight, tmp_path):
    """Their packets vanish, so no error ends the wait for them."""
    with eight.cut_off("node2", "node1"), eight.cut_off("node5", "node1"):
        _, exclude = triage(eight, tmp_path)
    assert exclude == ["node2", "node5"]


def test_a_cable_that_is_pulled_meanwhile(eight, tmp_path):
    process = eight.begin(tmp_path, "triage", "--hosts", "node[1-8]", "--timeout", 8)
    assert any(line.startswith("round 2") for line in process.stdout)
    with eight.unplugged("node7"):
        run = eight.end(process, tmp_path)
    assert run.cases[0]["triage"]["exclude"] == ["node7"], run.output


def test_two_faults_at_once(eight, tmp_path):
    with eight.slowed("node2", "200mbit"):
        found = triage(eight, tmp_path, "--inject", "bit-flip@5")
    assert found == ({"corrupt-device": [5], "slow-link": [1]}, ["node2", "node6"])
