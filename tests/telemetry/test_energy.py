"""Energy and the power-limit sweep, with CPU ranks that are assumed to be on the stand-in's GPUs."""

import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from driver import BIN, isograd, read_report, run
from standin import Gpus

CASE = ["--model", "mlp-tiny", "--layout", "ddp=2", "--steps", 1]


def timed_for_seconds(folder, env):
    """However fast the machine, some number of steps lasts long enough for the counters."""
    for steps in (400, 2000, 10000):
        [case] = run(folder / str(steps), *CASE, "--set", f"timed_steps={steps}", env=env).cases
        if case["metrics"]["step_seconds"]["median"] * steps > 1.5:
            break
    return case


def watts(case):
    return case["metrics"]["energy_joules"] / case["metrics"]["step_seconds"]["median"]


def test_energy_is_summed_over_the_ranks_gpus_by_uuid(tmp_path):
    gpus = Gpus(tmp_path, 3)
    gpus.set(2, demand=300_000, utilisation=80, throttle=4, memory=123_000)
    # This one has no counter, so its power readings serve.
    gpus.set(0, demand=200_000, has_energy=None, utilisation="denied")
    case = timed_for_seconds(tmp_path, gpus.under_ranks(2, 0))
    assert watts(case) == pytest.approx(500, rel=0.05)
    assert case["metrics"]["joules_per_token"] == pytest.approx(case["metrics"]["energy_joules"] / 512)
    first, second = case["ranks"]
    assert [first[key] for key in ("device_utilisation", "throttled_share", "device_memory_bytes")] == pytest.approx(
        [0.8, 1, 123_000]
    )
    assert "Insufficient Permissions" in second["unmeasured"]["device_utilisation"]


def test_a_shared_gpu_counts_once(tmp_path):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, demand=300_000)
    assert watts(timed_for_seconds(tmp_path, gpus.under_ranks(1, 1))) == pytest.approx(300, rel=0.05)


def test_one_gpu_that_does_not_answer_leaves_no_total(tmp_path):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, demand=None, has_energy=None)
    [case] = run(tmp_path / "out", *CASE, env=gpus.under_ranks(0, 1)).cases
    assert "Not Supported" in case["metrics"]["unmeasured"]["energy_joules"]


def rank_pids(folder):
    pids = []
    for record in sorted(folder.glob(".isograd-*/.isograd-*/rank-*.record")):
        with suppress(FileNotFoundError):
            pids.append(int.from_bytes(record.read_bytes()[4:8], "little"))
    return [pid for pid in pids if pid > 0]


@contextmanager
def meanwhile(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.005):
            with suppress(ProcessLookupError, FileNotFoundError):
                action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_cpu_ranks_get_rapls_energy(tmp_path):
    zone = tmp_path / "powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    for name, value in {"name": "package-0", "max_energy_range_uj": 40_000_000, "energy_uj": 0}.items():
        (zone / name).write_text(str(value))

    def draw_fifty_watts():
        (zone / "new").write_text(str(int(time.monotonic() * 50e6) % 40_000_000))
        (zone / "new").replace(zone / "energy_uj")

    with meanwhile(draw_fifty_watts):
        assert watts(timed_for_seconds(tmp_path, {"ISOGRAD_POWERCAP": str(zone.parent)})) == pytest.approx(50, rel=0.25)


def test_a_process_on_several_of_the_jobs_gpus_is_a_warning(tmp_path):
    gpus = Gpus(tmp_path, 2)

    def put_rank_one_on_both():
        for index in range(2) if len(pids := rank_pids(tmp_path / "out")) == 2 else ():
            if gpus.read(index, "processes") != pids[index:]:
                gpus.set(index, processes=" ".join(map(str, pids[index:])))

    with meanwhile(put_rank_one_on_both):
        result = run(tmp_path / "out", *CASE, "--set", "timed_steps=300", env=gpus.under_ranks(0, 1))
    assert result.status == 0
    assert ("process-on-several-gpus", [1]) in [
        (finding["code"], finding["ranks"]) for finding in result.cases[0]["findings"]
    ]


@pytest.fixture
def gpus(tmp_path):
    made = Gpus(tmp_path, 3)
    for index, limit in enumerate([650_000, 600_000, 550_000]):
        made.set(index, demand=700_000, limit=limit)
    return made


def limits(gpus):
    return [gpus.read(index, "limit")[0] for index in range(3)]


def test_all_ranks_get_the_lowest_limit_that_is_fast_enough_and_the_old_ones_come_back(gpus, tmp_path):
    def stall_at_the_lowest_limit():
        for pid in rank_pids(tmp_path / "out")[:1] if gpus.read(0, "limit") == [100_000] else ():
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.3)
            os.kill(pid, signal.SIGCONT)

    # A model whose every step is longer than the gaps between the stalls.
    options = ["--set", "batch=64", "--power-limits", "700,300,100", "--power-slowdown", 5, "--seconds", 0.3]
    with meanwhile(stall_at_the_lowest_limit):
        result = run(tmp_path / "out", *CASE, *options, command="bench", env=gpus.under_ranks(0, 1))
    assert result.status == 0, result.output
    assert result.cases[0]["bench"]["power"]["chosen_watts"] == 300
    assert gpus.read(0, "history") == [650_000, 700_000, 300_000, 100_000, 300_000, 650_000]
    assert gpus.read(1, "history") == [600_000, 700_000, 300_000, 100_000, 300_000, 600_000]
    assert gpus.read(2, "history") == []


@pytest.mark.parametrize("victim", ["rank", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_limits_come_back_on_every_way_out(gpus, tmp_path, victim):
    command = [
        BIN / "isograd",
        "bench",
        *map(str, CASE),
        "--power-limits",
        "200",
        "--seconds",
        "600",
        "--out",
        tmp_path / "out",
    ]
    # The pipe closes only once the process that holds the limits has ended too.
    with subprocess.Popen(command, env=os.environ | gpus.under_ranks(0, 1), stderr=subprocess.PIPE) as process:
        while limits(gpus)[:2] != [200_000] * 2 or len(pids := rank_pids(tmp_path / "out")) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(*((pids[1], signal.SIGKILL) if victim == "rank" else (process.pid, victim)))
        process.communicate(timeout=60)
    assert process.returncode == (-9 if victim == signal.SIGKILL else 3)
    assert limits(gpus) == [650_000, 600_000, 550_000]
    assert [case["findings"][0]["code"] for case in read_report(tmp_path / "out")["cases"]] == ["crash"] * (
        victim == "rank"
    )


@pytest.mark.parametrize(
    ("settable", "asked", "status", "said"),
    [
        ("denied", "300", 3, "Insufficient Permissions"),
        (None, "auto", 3, "Not Supported"),
        (1, "300,50", 2, "from 100 to 700"),
    ],
)
def test_a_sweep_that_cannot_be_done_starts_nothing(gpus, tmp_path, settable, asked, status, said):
    gpus.set(1, settable=settable)
    done = isograd("bench", *CASE, "--power-limits", asked, "--out", tmp_path / "out", env=gpus.under_ranks(0, 1))
    assert (done.returncode, said in done.stderr) == (status, True), done.stderr
    assert limits(gpus) == [650_000, 600_000, 550_000]
    assert not (tmp_path / "out").exists()
