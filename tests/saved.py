"""Reports for tests to read, made by editing one that a release wrote."""

import copy
import json
from datetime import datetime, timedelta

from driver import ROOT, isograd

# Written before reports named their shard, launcher or transports.
RELEASED = ROOT / "tests/reports/released-1.json"
MARKUP = """=1+1 </script><img src=x onerror="document.title='ran'"> ]]> & `a` | *b* [c](d) $(touch ran) \\ é"""


def report(cases=3, **head):
    """Passing cases named c0, c1 and so on, timed by bench on a quiet machine."""
    content = json.loads(RELEASED.read_text())
    sound = content["cases"][0]
    content["cases"] = [copy.deepcopy(sound) | {"id": f"c{number}"} for number in range(cases)]
    for case in content["cases"]:
        set_speed(case, 1000)
    return content | head


def set_speed(case, tokens_per_second, noise=0.005):
    median = 512 / tokens_per_second
    rounds = [median * (1 + noise * sign) for sign in (-1, 0, 1)]
    case["metrics"]["tokens_per_second"] = tokens_per_second
    case["metrics"]["step_seconds"] |= {"median": median, "round_medians": rounds}


def set_outcome(case, status, code="gradient-scale", expected="pass"):
    finding = {"code": code, "message": "why.", "ranks": [], "tensors": [], "step": 0, "details": "", "warning": False}
    case |= {"status": status, "expected": expected, "as_expected": status == expected}
    case |= {"findings": [] if status == "pass" else [finding], "expected_reason": "Known." * (expected != "pass")}


def save(folder, content, selected=None, stopped=None):
    count = len(content["cases"])
    content["summary"] |= {"selected": selected or count, "finished": count, "stopped": stopped}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(json.dumps(content))
    return folder


def on_day(day, content):
    return content | {"started": f"{datetime(2026, 1, 1, 2) + timedelta(days=day):%FT%TZ}"}


def night(day, speed=1000, cases=3, **head):
    content = on_day(day, report(cases, **head))
    for case in content["cases"]:
        set_speed(case, speed)
    return content


def compare(*arguments, **options):
    done = isograd("compare", "--gate", "--format", "json", *arguments, **options)
    assert done.returncode != 2, done.stderr
    comparison = json.loads(done.stdout)
    assert comparison["gate_status"] == done.returncode
    return done.returncode, comparison


def codes(comparison):
    """By case, and under "" those of the run as a whole that are no warning."""
    found = {case["id"]: [item["code"] for item in case["findings"]] for case in comparison["cases"]}
    found[""] = [item["code"] for item in comparison["findings"] if not item["warning"]]
    return {name: some for name, some in found.items() if some}


def holds(new, old):
    """Whether all that is in the old JSON is in the new."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old
