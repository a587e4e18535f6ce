"""The gate on a folder of nights: what happens to such folders never turns red into green."""

import json
import random
import shutil

import pytest
from driver import ROOT, isograd
from saved import codes, compare, night, on_day, save, set_outcome, set_speed

LEVEL = "accepted.level"


def fill(folder, speeds, first=0, **keys):
    return [save(folder / f"{day:03}", night(day, speed, **keys)) for day, speed in enumerate(speeds, first)]


def accept(*arguments):
    done = isograd("accept", *arguments, "--reason", "a slower kernel is right")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_step_stays_red_through_pruning_until_it_is_accepted(tmp_path):
    nights = tmp_path / "nights"
    statuses = []
    for day, speed in enumerate([1000] * 3 + [700] * 8):
        tonight = save(tmp_path / "tonight", night(day, speed))
        status, comparison = compare(nights, tonight, "--keep", 2)
        statuses.append(status)
    assert statuses == [3, 0, 0] + [1] * 8
    assert len(list(nights.iterdir())) == 3
    assert "oldest runs, from 2026-01-01T02:00:00Z on, since none was accepted" in comparison["verdict"]
    assert "the nights before that are gone" in comparison["findings"][0]["message"]

    assert "slower" in accept(nights, tonight)
    assert compare(nights, tonight)[0] == 0
    status, comparison = compare(nights, save(tonight, night(11, 700)))
    assert (status, "a slower kernel is right" in comparison["verdict"]) == (0, True)
    assert compare(nights, save(tonight, night(12, 500)))[0] == 1


def test_accepting_takes_what_stopped_the_gate_and_launders_nothing_else(tmp_path):
    fill(tmp_path, [1000] * 7, cases=4)

    def later(day, speed):
        content = night(day)
        set_outcome(content["cases"][0], "fail")
        content["cases"][1]["workload"] = "f" * 16
        set_speed(content["cases"][2], speed)
        return save(tmp_path / f"{day:03}", content)

    later(7, 920)
    assert set(codes(compare(tmp_path)[1])) == {"c0", "c1", "c3"}
    accept(tmp_path)
    later(8, 920)
    status, comparison = compare(tmp_path)
    assert (status, codes(comparison)) == (0, {"c0": ["still-failing"]})
    later(9, 850)
    assert codes(compare(tmp_path)[1])["c2"] == ["slower"]


def test_what_cannot_be_a_level_is_not_accepted(tmp_path):
    first, _ = fill(tmp_path / "nights", [1000, 1000])
    accept(tmp_path / "nights")
    record = (tmp_path / "nights" / LEVEL).read_text()
    loaded = night(5)
    loaded["summary"]["load"] = 0.5
    for path, message in [
        (first, "a later run is accepted"),
        (save(tmp_path / "cut", night(5), 9, "interrupted"), "not whole"),
        (save(tmp_path / "loaded", loaded), "loaded"),
    ]:
        done = isograd("accept", tmp_path / "nights", path, "--reason", "why not")
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert isograd("accept", tmp_path / "nights", "--reason", " ").returncode == 2
    assert (tmp_path / "nights" / LEVEL).read_text() == record


def test_the_first_bad_night_is_named_with_what_changed_then(tmp_path):
    for day, speed in enumerate([1000] * 8 + [400] + [1000] * 3 + [750] * 20):
        content = night(day, speed)
        content["environment"]["versions"]["mpi"] = "new" if day >= 12 else "old"
        save(tmp_path / str(day), content)
    status, comparison = compare(tmp_path)
    assert (status, comparison["speed"]["since"]) == (1, "2026-01-13T02:00:00Z")
    assert "which changed versions.mpi from old to new" in comparison["cases"][0]["findings"][0]["message"]
    speed = comparison["cases"][0]["history"][0]
    assert (len(speed["values"]), speed["steps"]) == (32, [{"night": 12, "ratio": pytest.approx(0.75)}])


@pytest.mark.parametrize(
    ("speeds", "status"),
    [
        ([300, 600, 700, *[1000] * 5, 700], 1),
        ([1000, 500, 1000, 700, 1000, 300, 1000, 700], 1),
        ([1000, 700, 700, 700, 1000], 0),
        ([1000 * 0.98**day for day in range(10)], 1),
        ([*[1000] * 7, *[1500] * 7, 1050], 1),
        ([*[1000] * 7, 1500, 1000], 0),
    ],
    ids=["bad first nights", "bad nights", "mended", "a drift", "a gain that is lost", "one lucky night"],
)
def test_histories(tmp_path, speeds, status):
    fill(tmp_path, speeds)
    assert compare(tmp_path)[0] == status


def test_a_slower_kind_of_machine_does_not_become_its_own_baseline(tmp_path):
    fill(tmp_path, [1000] * 3)
    for day in (3, 4, 5):
        content = night(day, 600)
        content["environment"]["devices"][0]["name"] = "An older CPU"
        save(tmp_path / str(day), content)
        assert compare(tmp_path)[0] == 1
    accept(tmp_path)
    assert compare(tmp_path, save(tmp_path / "6", on_day(6, content)))[0] == 0
    assert compare(tmp_path, save(tmp_path / "7", night(7, 600)))[0] == 1


def test_lost_devices_are_never_a_pass(tmp_path):
    for day, gpus in enumerate([8, 8, 7, 7]):
        content = night(day)
        devices = content["environment"]["devices"]
        devices += [devices[0] | {"kind": "cuda", "name": "GPU", "cores": None}] * gpus
        save(tmp_path / str(day), content)
    status, comparison = compare(tmp_path)
    assert (status, codes(comparison)) == (3, {"": ["devices-lost"]})


def test_the_gate_knows_which_run_it_was_meant_to_judge(tmp_path):
    nights = tmp_path / "nights"
    paths = fill(nights, [1000, 1000, 500, 1000], run_id="41")
    assert compare(nights)[0] == 0
    assert compare(nights, "--out", paths[2])[0] == 1
    assert compare(nights, paths[3], "--run-id", 41)[0] == 0
    wrong = [compare(nights, paths[3], "--run-id", 42), compare(nights, env={"GITHUB_RUN_ID": "42"})]
    (nights / "004").mkdir()
    wrong += [compare(nights), compare(nights, "--out", nights / "004"), compare(nights)]
    assert [(status, codes(comparison)) for status, comparison in wrong] == [(3, {"": ["wrong-run"]})] * 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.json", ""),
        ("x.json", "{}"),
        ("x.json.gz", "\x1f"),
        ("x", '{"schema_version": 1, "sta'),
        (LEVEL, "{"),
        ("x/report.json", "[]"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, name, text):
    fill(tmp_path, [1000, 1000])
    (tmp_path / "notes.txt").write_text("{ not ours")
    (tmp_path / "commit.json").write_text('{"sha": "abc"}')
    assert compare(tmp_path)[0] == 0
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    done = isograd("compare", tmp_path, "--gate")
    assert (done.returncode, name in done.stderr) == (2, True), done.stderr


def test_a_released_comparison_serves_as_history(tmp_path):
    old = json.loads((ROOT / "tests/released/comparison.json").read_text())
    known = [case for case in old["cases"] if (case["runs"][-1] or {}).get("tokens_per_second")]
    (tmp_path / "nights").mkdir()
    shutil.copy(ROOT / "tests/released/comparison.json", tmp_path / "nights")
    content = night(9999, cases=len(known))
    for case, before in zip(content["cases"], known, strict=True):
        figures = before["runs"][-1]
        case |= {"id": before["id"], "workload": figures["workload"], "oversubscribed": figures["oversubscribed"]}
        set_speed(case, figures["tokens_per_second"] / 5)
    status, comparison = compare(tmp_path / "nights", save(tmp_path / "tonight", content))
    assert (status, "slower" in codes(comparison)[known[0]["id"]]) == (1, True)


def slower(content):
    for case in content["cases"]:
        set_speed(case, case["metrics"]["tokens_per_second"] * 0.7)


HARMS = [
    slower,
    lambda content: set_speed(content["cases"][1], 600),
    lambda content: content["cases"][0]["metrics"].update(peak_memory_bytes=10**12),
    lambda content: set_outcome(content["cases"][2], "fail"),
    lambda content: content["cases"].pop(),
    lambda content: content["cases"][0].update(oversubscribed=True),
]


class Accidents:
    """A red history, and what people and CI jobs do to one."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.harm = HARMS[seed % len(HARMS)]
        self.nights, self.tonight = folder / "nights", folder / "tonight"
        self.sound = set()  # The files that hold a good night, or the record.
        good, self.day = self.random.randint(1, 9), 0
        for _ in range(good):
            self.sound.add(self.run(self.nights / str(self.day), lambda _: None))
        for _ in range(self.random.randint(0, 10)):
            self.run(self.nights / str(self.day), self.harm)
        self.run(self.tonight, self.harm)

    def run(self, folder, harm):
        content = night(self.day)
        self.day += 1
        for case in content["cases"]:
            set_speed(case, 1000 * self.random.lognormvariate(0, 0.02))
        harm(content)
        return save(folder, content) / "report.json"

    def pick(self):
        return self.random.choice(sorted(path for path in self.nights.rglob("*") if path.is_file()))

    def place(self):
        stem = str(self.random.randrange(10**9))
        path = self.nights / self.random.choice(
            [f"{stem}.json", f"{stem}/report.json", f"a/{stem}.json", stem, f"{stem}.bak", "report.json"]
        )
        path.parent.mkdir(exist_ok=True)
        return self.place() if path.exists() else path

    def copy(self):
        source, target = self.pick(), self.place()
        shutil.copy(source, target)
        self.sound |= {target} if source in self.sound else set()
        return source

    def rename(self):
        source = self.copy()
        source.unlink()
        self.sound.discard(source)

    def drop(self):
        for _ in range(self.random.randint(1, 12)):
            if self.sound - {path := self.pick()}:
                path.unlink()
                self.sound.discard(path)

    def resave(self):
        path = self.random.choice([self.pick(), self.tonight / "report.json"])
        content = json.loads(path.read_bytes(), parse_float=lambda text: float(f"{float(text):.15g}"))
        text = json.dumps(content, sort_keys=self.random.random() < 0.5, indent=self.random.choice([None, 2]))
        path.write_text(
            text,
            encoding=self.random.choice(["utf-8", "utf-8-sig", "utf-16"]),
            newline=self.random.choice(["\n", "\r\n"]),
        )

    def retry_the_gate(self):
        shutil.copy(self.tonight / "report.json", self.place())

    def retry_the_run(self):
        self.retry_the_gate()
        self.run(self.tonight, self.harm)

    def gate(self):
        files = sorted(path for path in self.nights.rglob("*") if path.is_file())
        self.random.shuffle(files)
        history = self.random.choice([[self.nights], [self.nights], files])
        status = compare(*history, self.tonight)[0]
        if (self.nights / LEVEL).exists() and history != files:
            self.sound.add(self.nights / LEVEL)
        return status


@pytest.mark.parametrize("seed", range(60))
def test_no_mix_of_accidents_turns_a_red_run_green(tmp_path, seed):
    history = Accidents(tmp_path, seed)
    accidents = [
        history.copy,
        history.rename,
        history.drop,
        history.resave,
        history.retry_the_gate,
        history.retry_the_run,
    ]
    for _ in range(5):
        for accident in history.random.choices(accidents, k=history.random.randint(0, 6)):
            accident()
        assert history.gate() in (1, 3)
