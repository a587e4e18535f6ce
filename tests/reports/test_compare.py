"""`compare` on runs that are named one by one."""

import copy

import pytest
from driver import isograd, run, write_suite
from saved import RELEASED, codes, compare, on_day, report, save, set_outcome, set_speed


def of(tmp_path, *reports, options=()):
    return compare(*(save(tmp_path / str(day), on_day(day, content)) for day, content in enumerate(reports)), *options)


def test_each_case_is_the_same_faster_slower_or_too_noisy(tmp_path):
    last = report(4)
    for case, speed, noise in zip(last["cases"], (1020, 1500, 700, 700), (0.005, 0.005, 0.005, 0.5), strict=True):
        set_speed(case, speed, noise)
    status, comparison = of(tmp_path, report(4), report(4), report(4), last)
    assert [case["speed"]["trend"] for case in comparison["cases"]] == ["same", "better", "worse", "noisy"]
    assert comparison["cases"][2]["speed"]["ratio"] == pytest.approx(0.7)
    assert (status, codes(comparison)) == (1, {"c2": ["slower"]})
    assert isograd("compare", tmp_path / "0", tmp_path / "3").returncode == 0
    assert compare(tmp_path / "0", tmp_path / "3", "--threshold", "35%")[0] == 0


def test_nights_that_disagree_are_too_noisy_and_never_called_free_of_regressions(tmp_path):
    nights = [report(1) for _ in range(6)]
    for night, speed in zip(nights, (800, 1200, 850, 1300, 1000, 750), strict=True):
        set_speed(night["cases"][0], speed, noise=0.1)
    status, comparison = of(tmp_path, *nights)
    assert (status, comparison["cases"][0]["speed"]["trend"]) == (0, "noisy")
    paths = sorted(tmp_path.iterdir())
    assert len(compare(*paths, "--nights", 1)[1]["runs"]) == 2
    for name in ("terminal", "markdown", "junit"):
        text = isograd("compare", *paths, "--format", name).stdout.lower()
        assert ("too noisy to say" in text, "no regression" in text, "passed:" in text) == (True, False, False)


def test_a_slowdown_that_no_case_shows_alone_shows_overall(tmp_path):
    before, after = report(40), report(40)
    for content, speed in ((before, 1000), (after, 750)):
        for case in content["cases"]:
            set_speed(case, speed, noise=0.2)
    status, comparison = of(tmp_path, before, after)
    assert (status, codes(comparison), comparison["findings"][0]["code"]) == (1, {"": ["slower"]}, "slower")


def test_memory_and_energy_are_gated_too(tmp_path):
    before, after = report(), report()
    after["cases"][0]["metrics"]["peak_memory_bytes"] *= 2
    before["cases"][1]["metrics"]["joules_per_token"], after["cases"][1]["metrics"]["joules_per_token"] = 1, 1.5
    assert codes(of(tmp_path, before, after)[1]) == {"c0": ["more-memory"], "c1": ["more-energy"]}


@pytest.mark.parametrize(
    ("before", "after", "status", "code"),
    [
        (["pass"], ["fail"], 1, "new-failure"),
        (["pass"], ["error", "hang"], 1, "new-failure"),
        (["pass"], ["unsupported", "unsupported"], 1, "new-failure"),
        (["error", "hang"], ["fail"], 1, "new-failure"),
        (["fail", "leak", "fail"], ["pass", "", "fail"], 1, "new-failure"),
        (["fail"], ["fail"], 0, "still-failing"),
        (["fail"], ["pass"], 0, "fixed"),
        (["pass"], ["fail", "leak", "fail"], 0, "expected-now"),
    ],
)
def test_outcomes(tmp_path, before, after, status, code):
    nights = report(), report()
    set_outcome(nights[0]["cases"][0], *before)
    set_outcome(nights[1]["cases"][0], *after)
    found, comparison = of(tmp_path, *nights)
    assert (found, codes(comparison)) == (status, {"c0": [code]})


def test_a_case_that_vanished_or_fails_stays_red(tmp_path):
    last = report(2)
    set_outcome(last["cases"][0], "fail")
    status, comparison = of(tmp_path, report(3), last, last, last)
    assert (status, codes(comparison)) == (1, {"c0": ["new-failure"], "c2": ["vanished"]})
    for case in (comparison["cases"][0], comparison["cases"][2]):
        assert "first bad night is 2026-01-02" in case["findings"][0]["message"]


def test_another_workload_under_the_same_id_is_never_compared(tmp_path):
    last = report()
    last["cases"][0]["workload"], last["cases"][0]["config"]["seq_len"] = "f" * 16, 64
    status, comparison = of(tmp_path, report(), last)
    case = comparison["cases"][0]
    assert (status, case["speed"], case["memory"]) == (1, None, None)
    assert "seq_len was 32 and is 64" in case["findings"][0]["message"]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda case: case.update(oversubscribed=True), ["speed-not-compared", "figure-missing"]),
        (lambda case: case.update(device="cpu"), ["speed-not-compared", "figure-missing"]),
        (lambda case: case["metrics"].update(tokens_per_second=None), ["speed-not-compared"]),
        (lambda case: case["metrics"].update(peak_memory_bytes=None), ["figure-missing"]),
        (lambda case: case["metrics"].update(joules_per_token=None), ["figure-missing"]),
        (lambda case: case["bench"].update(collectives=[]), ["figure-missing"]),
    ],
    ids=range(6),
)
def test_a_figure_that_cannot_be_compared_is_no_pass_on_any_night(tmp_path, change, found):
    before = with_collectives(report(2), 1e9)
    before["cases"][0] |= {"device": "cuda"}
    before["cases"][0]["metrics"]["joules_per_token"] = 1
    last = copy.deepcopy(before)
    change(last["cases"][0])
    status, comparison = of(tmp_path, before, last, last)
    assert (status, sorted(set(codes(comparison)["c0"]))) == (3, sorted(found))
    assert comparison["verdict"].startswith("No verdict")


def with_collectives(content, rate, axis="dp_shard"):
    row = {"axis": axis, "operation": "all_reduce", "ranks": 2, "bytes": 1 << 24, "seconds": 1, "wrong_ranks": []}
    content["cases"][0]["bench"]["collectives"] = [row | {"bus_bytes_per_second": rate}]
    return content


def test_bandwidths_are_compared(tmp_path):
    status, comparison = of(tmp_path, with_collectives(report(1), 2e9), with_collectives(report(1), 1e9))
    [row] = comparison["cases"][0]["bandwidths"]
    assert (status, codes(comparison)) == (1, {"c0": ["less-bandwidth"]})
    assert (row["collective"], row["change"]["ratio"]) == ("all_reduce of 16.8 MB", pytest.approx(0.5))


def test_one_figure_of_a_single_launch_must_be_off_twice_or_by_half(tmp_path):
    def night(speed, stalled=()):
        content = with_collectives(report(6), 1e9)
        [row] = content["cases"][0]["bench"]["collectives"]
        rates = {name: 1e8 if name in stalled else 1e9 for name in "abcd"}
        content["cases"][0]["bench"]["collectives"] = [
            row | {"operation": name, "bus_bytes_per_second": rate} for name, rate in rates.items()
        ]
        for case in content["cases"][1:]:
            case["bench"] = None
            case["metrics"]["step_seconds"] |= {"round_medians": [], "spread": 0.01}
        content["cases"][1]["metrics"]["tokens_per_second"] = speed
        return content

    def found(*last):
        return {name: set(some) for name, some in codes(of(tmp_path, *[night(1000)] * 12, *last)[1]).items() if name}

    both = {"c0": {"less-bandwidth"}, "c1": {"slower"}}
    assert found(night(700, "a")) == {}
    assert found(night(700, "a"), night(700, "a")) == found(night(500, "abc")) == both


def configuration(name, speed, **keys):
    content = with_collectives(report(1), 1e9, axis=name)
    content["cases"][0] |= {"id": name, **keys}
    set_speed(content["cases"][0], speed)
    return content


def test_configurations_of_one_workload_get_a_ratio(tmp_path):
    status, comparison = of(
        tmp_path, configuration("ddp2", 1000), configuration("tp2", 500), configuration("fsdp2", 1500)
    )
    [case] = comparison["cases"]
    assert (status, codes(comparison), case["baseline"]["id"]) == (0, {}, "ddp2")
    assert (case["speed"]["ratio"], case["speed"]["trend"], len(case["bandwidths"])) == (
        pytest.approx(1.5),
        "better",
        1,
    )
    rows = [line.split() for line in isograd("compare", *sorted(tmp_path.iterdir())).stdout.splitlines()]
    assert [row[3] for row in rows if row[:2] in (["B", "tp2"], ["C", "fsdp2"])] == ["0.50", "1.50"]
    # In a history, it is a case that has gone.
    assert codes(compare(tmp_path)[1]) == {"fsdp2": ["new"], "ddp2": ["vanished"], "tp2": ["vanished"]}


def test_each_case_is_set_against_the_one_most_like_it(tmp_path):
    before, after = report(3), report(3)
    for content, engine, layouts in ((before, "a", "ddp2 fsdp2 tp2"), (after, "b", "tp2 ddp2 fsdp2")):
        for case, layout in zip(content["cases"], layouts.split(), strict=True):
            case["id"] = f"{engine}.model.{layout}"
    after["cases"][2]["workload"] = "f" * 16
    found = {case["id"]: (case["baseline"] or {}).get("id") for case in of(tmp_path, before, after)[1]["cases"]}
    assert found == {
        "b.model.tp2": "a.model.tp2",
        "b.model.ddp2": "a.model.ddp2",
        "b.model.fsdp2": None,
        "a.model.fsdp2": None,
    }


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("name", ["ddp2", "fsdp2"])
def test_a_loaded_machine_gives_no_faster_or_slower(tmp_path, side, name):
    runs = [configuration("ddp2", 1000), configuration(name, 300)]
    runs[side]["summary"]["load"] = 0.4
    status, comparison = of(tmp_path, *runs)
    assert (status, codes(comparison)) == (3, {"": ["loaded-machine"]})
    assert (comparison["cases"][0]["speed"] or {"trend": "noisy"})["trend"] == "noisy"
    assert "The machine was loaded" in isograd("report", tmp_path / str(side)).stdout


def test_runs_with_nothing_in_common_or_cut_short_never_pass(tmp_path):
    assert of(tmp_path, report(0), report(2))[0] == 3
    assert (
        compare(save(tmp_path / "a", report(2)), save(tmp_path / "b", on_day(1, report(2)), 3, "interrupted"))[0] == 3
    )


def test_environments_differ_and_other_devices_stay_out_of_the_baseline(tmp_path):
    elsewhere, last = report(), report()
    elsewhere["environment"]["devices"][0]["name"] = "Another CPU"
    set_speed(elsewhere["cases"][0], 9000)
    last["environment"]["variables"]["NCCL_ALGO"] = "Ring"
    status, comparison = of(tmp_path, report(), elsewhere, last)
    differences = {row["key"]: row["values"] for row in comparison["environment"]}
    assert (status, set(differences)) == (0, {"devices", "variables.NCCL_ALGO"})
    assert differences["variables.NCCL_ALGO"] == [None, None, "Ring"]
    assert comparison["cases"][0]["baseline"]["tokens_per_second"] == pytest.approx(1000)


def shard(folder, index, day, **head):
    content = report(4, shard=f"{index}/2", started=f"2026-01-0{day}T02:0{index}:00Z", **head)
    content["cases"] = content["cases"][index - 1 :: 2]
    return save(folder / f"{day}-{index}", content)


def test_shards_merge_by_run_and_a_missing_one_is_seen(tmp_path):
    paths = [shard(tmp_path, index, day) for day in (1, 2) for index in (2, 1)]
    for given in (paths, [tmp_path]):
        status, comparison = compare(*given)
        assert (status, [entry["summary"]["finished"] for entry in comparison["runs"]]) == (0, [4, 4])
    status, comparison = compare(*paths[:3])
    assert (status, codes(comparison)) == (1, {"c0": ["vanished"], "c2": ["vanished"]})
    assert compare(paths[0], paths[2])[0] == 3
    for merged in ("once", "twice"):
        source = paths[0] if merged == "once" else tmp_path / "once"
        assert "No verdict" in isograd("report", source, "--out", tmp_path / merged, "--format", "markdown").stdout
    assert "Passed" in isograd("report", tmp_path / "twice", paths[1], "--format", "markdown").stdout
    assert len(compare(paths[0], paths[3])[1]["runs"]) == 2
    assert len(compare(shard(tmp_path, 1, 3, run_id="7"), shard(tmp_path, 2, 3, run_id="8"))[1]["runs"]) == 2


def test_the_last_run_is_never_its_own_baseline(tmp_path):
    save(tmp_path / "1", report(3))
    assert compare(tmp_path, save(tmp_path / "2", report(2, started="2027-01-01T00:00:00Z")))[0] == 1


def test_real_shards_merge_and_compare_with_a_whole_run(tmp_path):
    suite = write_suite(tmp_path, [{"matrix": {"seed": [1, 2, 3]}}], defaults={"model": "mlp-tiny", "timed_steps": 0})
    run(tmp_path / "whole", suite)
    for index in (1, 2):
        assert run(tmp_path / "parts" / str(index), suite, "--shard", f"{index}/2").report["shard"] == f"{index}/2"
    status, comparison = compare(tmp_path / "whole", tmp_path / "parts")
    assert (status, len(comparison["cases"]), codes(comparison)) == (0, 3, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RELEASED.read_text()[:999], "is not a report"),
        ("[" * 100000 + "]" * 100000, "is not a report"),
        ('{"schema_version": 2}', "this isograd reads 1"),
        ('{"schema_version": 1, "cases": 3}', "is damaged"),
        ('{"cases": []}', "has no schema_version"),
    ],
    ids=range(5),
)
def test_what_is_no_report_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    done = isograd("compare", RELEASED, tmp_path / "bad.json")
    assert (done.returncode, message in done.stderr, "bad.json" in done.stderr) == (2, True, True), done.stderr


def test_bad_usage(tmp_path):
    for arguments, message in [
        ([RELEASED], "only one run"),
        ([RELEASED, RELEASED], "only one run"),
        ([RELEASED, RELEASED, "--keep", 3], "not a history"),
        ([RELEASED, tmp_path], "has no report.json"),
        ([RELEASED, tmp_path / "none"], "No such file"),
        ([RELEASED, RELEASED, "--threshold", "10"], "write 0.1 or 10%"),
    ]:
        done = isograd("compare", *arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
