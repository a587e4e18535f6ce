"""Energy and the power-limit sweep, with CPU ranks that are assumed to be on the stand-in's GPUs."""

import math
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from driver import BIN, ROOT, findings, isograd, read_report, run
from standin import Gpus

MODEL = ["--model", "mlp-tiny", "--steps", 1]
CASE = [*MODEL, "--layout", "ddp=2"]


@pytest.fixture(scope="module")
def timed_for_seconds():
    """Runs as many steps as the counters need, however fast the machine. The next run starts from that number."""
    steps = 20

    def timed(out, env, *arguments):
        nonlocal steps
        for _ in range(6):
            done = run(out, *arguments, "--set", f"timed_steps={steps}", "--overwrite", env=env)
            assert done.status == 0, done.output
            median = done.cases[0]["metrics"]["step_seconds"]["median"]
            if median * steps > 1.5:
                return done.cases[0]
            steps = math.ceil(2 / median)
        pytest.fail("each run's steps were much faster than the last one's")

    return timed


def watts(case):
    return case["metrics"]["energy_joules"] / case["metrics"]["step_seconds"]["median"]


def rank_pids(folder):
    pids = []
    for record in sorted(folder.glob(".isograd-*/.isograd-*/rank-*.record")):
        with suppress(FileNotFoundError):
            pids.append(int.from_bytes(record.read_bytes()[4:8], "little"))
    return [pid for pid in pids if pid > 0]


@contextmanager
def meanwhile(action, pause=0.005):
    done = threading.Event()

    def repeat():
        while not done.wait(pause):
            with suppress(ProcessLookupError, FileNotFoundError):
                action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture(scope="module")
def metered(tmp_path_factory, timed_for_seconds):
    """Ranks 0 and 2 share GPU 2. Rank 1 is on GPU 0, and has a context on GPU 2 as well. GPU 1 is not the job's."""
    folder = tmp_path_factory.mktemp("metered")
    gpus = Gpus(folder, 3)
    gpus.set(2, demand=300_000, utilisation=80, throttle=4, memory=123_000)
    # This one has no counter, so its power readings serve.
    gpus.set(0, demand=200_000, has_energy=None, utilisation="denied")

    def list_the_processes():
        if len(pids := rank_pids(folder / "out")) == 3 and gpus.read(2, "processes") != pids:
            gpus.set(0, processes=pids[1])
            gpus.set(2, processes=" ".join(map(str, pids)))

    with meanwhile(list_the_processes, pause=0.05):
        return timed_for_seconds(folder / "out", gpus.under_ranks(2, 0, 2), *MODEL, "--layout", "ddp=3")


def test_energy_is_summed_over_the_ranks_gpus_by_uuid_and_a_shared_one_counts_once(metered):
    assert watts(metered) == pytest.approx(500, rel=0.05)
    assert metered["metrics"]["joules_per_token"] == pytest.approx(metered["metrics"]["energy_joules"] / 512)
    first, second, _ = metered["ranks"]
    assert [first[key] for key in ("device_utilisation", "throttled_share", "device_memory_bytes")] == pytest.approx(
        [0.8, 1, 123_000]
    )
    assert "Insufficient Permissions" in second["unmeasured"]["device_utilisation"]


def test_a_process_on_several_of_the_jobs_gpus_is_a_warning(metered):
    spread = findings(metered)["process-on-several-gpus"]
    assert (spread["ranks"], spread["warning"]) == ([1], True)


def test_one_gpu_that_does_not_answer_leaves_no_total(tmp_path):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, demand=None, has_energy=None)
    [case] = run(tmp_path / "out", *CASE, env=gpus.under_ranks(0, 1)).cases
    assert "Not Supported" in case["metrics"]["unmeasured"]["energy_joules"]


def test_cpu_ranks_get_rapls_energy(tmp_path, timed_for_seconds):
    zone = tmp_path / "powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    for name, value in {"name": "package-0", "max_energy_range_uj": 40_000_000, "energy_uj": 0}.items():
        (zone / name).write_text(str(value))

    def draw_fifty_watts():
        (zone / "new").write_text(str(int(time.monotonic() * 50e6) % 40_000_000))
        (zone / "new").replace(zone / "energy_uj")

    with meanwhile(draw_fifty_watts):
        case = timed_for_seconds(tmp_path / "out", {"ISOGRAD_POWERCAP": str(zone.parent)}, *CASE)
    assert watts(case) == pytest.approx(50, rel=0.25)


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
            time.sleep(0.02)
            os.kill(pid, signal.SIGCONT)

    # A model whose every step is longer than the gaps between the stalls.
    options = ["--set", "batch=64", "--power-limits", "700,300,100", "--power-slowdown", 2, "--seconds", 0.3]
    with meanwhile(stall_at_the_lowest_limit):
        result = run(tmp_path / "out", *CASE, *options, command="bench", env=gpus.under_ranks(0, 1))
    assert result.status == 0, result.output
    power = result.cases[0]["bench"]["power"]
    seconds = {point["limit_watts"]: point["step_seconds"] for point in power["points"]}
    assert list(seconds) == [700, 300, 100]
    # On quiet cores this is 300, but other work can slow any of the trials.
    chosen = min(limit for limit, own in seconds.items() if own <= 2 * min(seconds.values()))
    assert power["chosen_watts"] == chosen
    assert gpus.read(0, "history") == [650_000, 700_000, 300_000, 100_000, 1000 * chosen, 650_000]
    assert gpus.read(1, "history") == [600_000, 700_000, 300_000, 100_000, 1000 * chosen, 600_000]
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


def test_verify_gives_each_ranks_gpu_readings(tmp_path):
    gpus = Gpus(tmp_path, 2)
    gpus.set(1, memory=123_000)
    (tmp_path / "train.py").write_text(
        f"import sys, time, torch\nsys.path.append({str(ROOT / 'examples')!r})\nimport ddp\n"
        "from torch.optim.optimizer import register_optimizer_step_pre_hook as before_step\n"
        "before_step(lambda *_: time.sleep(0.1))\nddp.main()\n"
    )
    done = run(tmp_path / "out", "-n", 2, tmp_path / "train.py", command="verify", env=gpus.under_ranks(0, 1))
    assert done.status == 0, done.output
    assert done.cases[0]["ranks"][1]["device_memory_bytes"] == 123_000
