"""The pages in Firefox, used as a reader would. scripts/test-page runs this."""

import copy
import os
import shutil
import sys
from pathlib import Path

import pytest
from driver import isograd, run, run_cases
from saved import MARKUP, night, report, save, set_outcome, set_speed
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, path, fragment=""):
        self.browser.get("about:blank")
        self.browser.get(path.as_uri() + fragment)
        self.browser.execute_script("window.errors = []; window.onerror = (error) => errors.push(error)")

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def is_sound(self):
        """It raised no error, fetched nothing, drew no number that is none, and is no wider than its window."""
        return self.browser.execute_script("""
            const drawn = [...document.querySelectorAll("svg")].map((svg) => svg.innerHTML).join("");
            return errors.length === 0 && performance.getEntriesByType("resource").length === 0 &&
                !/NaN|undefined/.test(drawn) && !/undefined|null|\\[object/.test(document.body.innerText) &&
                document.documentElement.scrollWidth <= innerWidth""")


@pytest.fixture(scope="module")
def page():
    options = webdriver.FirefoxOptions()
    options.add_argument("--headless")
    # conda's firefox is a shell script, which the driver refuses.
    options.binary_location = str(Path(sys.prefix) / "bin/FirefoxApp/firefox")
    options.set_preference("network.dns.disabled", True)
    env = os.environ | {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"), env=env)) as browser:
        browser.set_window_size(1280, 900)
        yield Page(browser)


def page_of(folder, *arguments):
    done = isograd(*arguments, "--format", "html")
    assert done.returncode == 0, done.stderr
    (folder / "page.html").write_text(done.stdout)
    return folder / "page.html"


def test_a_real_run_opens_on_its_verdict_and_finding_and_draws_every_case(page, tmp_path):
    cases = [
        {"layout": "pp=2"},
        {"layout": "ddp=2", "inject": "sum-not-mean", "name": MARKUP},
        {"layout": "ddp=2", "timed_steps": 0, "steps": 1},
        {"model": "llama-8b", "layout": "fsdp=64"},
    ]
    done = run_cases(tmp_path, cases)
    page.open(done.folder / "report.html")
    assert page.browser.title.startswith("Failed: ")
    assert [title.text for title in page.all("h2")] == [
        "Findings",
        "Layouts",
        "Case",
        "Scaling",
        "All cases",
        "Environment",
    ]
    card = page.one("#findings article")
    assert card.location["y"] < 300
    assert MARKUP in card.text
    assert "gradient-scale" in card.text
    assert page.all("img") == []
    assert MARKUP in page.one("#case h3").text
    for index, case in enumerate(done.cases):
        page.one(f'.mark[data-index="{index}"]').click()
        assert page.one("#case h3").text.startswith(case["id"])
        assert page.is_sound()
    assert "Not measured" in page.one("#time").text
    page.open(done.folder / "report.html", "#" + done.cases[0]["id"])
    assert len(page.all("#case svg")) == 3
    assert len(page.all("#errors tbody tr")) == len(done.cases[0]["gradients"])
    assert "predicted peak" in page.one("#memory").text
    page.browser.set_window_size(500, 900)
    assert page.is_sound()
    page.browser.set_window_size(1280, 900)


def test_a_thousand_cases_and_a_thousand_ranks(page, tmp_path):
    content = report(1000)
    for number, case in enumerate(content["cases"]):
        case["layout"] = f"ddp={number % 250 + 1}"
    wide = content["cases"][777]
    wide["ranks"] = [copy.deepcopy(wide["ranks"][0]) | {"rank": rank, "host": f"n{rank // 8}"} for rank in range(1000)]
    set_outcome(wide, "fail")
    page.open(page_of(tmp_path, "report", save(tmp_path, content)))
    assert (len(page.all(".mark")), len(page.all("#cases tbody tr"))) == (1000, 100)
    assert page.one("#matrix tbody tr .bad").get_attribute("data-index") == "777"
    assert len(page.all("#time svg *")) < 50
    chart = page.one("#time svg")
    page.browser.execute_script("arguments[0].scrollIntoView()", chart)
    ActionChains(page.browser).move_to_element(chart).perform()
    assert 400 < int(page.one("#time .readout").text.split()[1]) < 500
    page.one("#cases .more").click()
    assert len(page.all("#cases tbody tr")) == 500
    page.one("#cases input").send_keys("c99")
    assert len(page.all("#cases tbody tr")) == 11
    assert page.is_sound()


def test_scaling_and_a_run_with_no_case(page, tmp_path):
    content = report(3)
    for case, ranks, efficiency in zip(content["cases"], (1, 2, 4), (None, 0.9, 0.7), strict=True):
        case |= {"world_size": ranks, "layout": f"ddp={ranks}"}
        case["metrics"]["scaling_efficiency"] = efficiency
        case["bench"] |= {"scaling": "strong", "scaling_base": "c0"} if efficiency else {}
    page.open(page_of(tmp_path, "report", save(tmp_path, content)))
    assert page.one("#scaling .readout").text == "ranks 4: ddp 70%"
    page.open(page_of(tmp_path, "report", save(tmp_path, report(0), 5, "interrupted by SIGINT")))
    assert page.one("header").text.startswith("No verdict")
    assert page.is_sound()


@pytest.mark.parametrize("nights", [1, 5])
def test_a_comparison(page, tmp_path, nights):
    runs = [night(day) for day in range(nights)] + [night(nights, cases=2)]
    runs[-2]["cases"][2]["id"] = MARKUP
    set_speed(runs[-1]["cases"][1], 600)
    runs[-1]["environment"]["variables"]["NCCL_ALGO"] = MARKUP
    page.open(page_of(tmp_path, "compare", *(save(tmp_path / str(i), content) for i, content in enumerate(runs))))
    assert page.browser.title.startswith("Failed: comparison")
    assert MARKUP in page.one("#findings").text
    assert MARKUP in page.one("#environment").text
    Select(page.one("#cases select")).select_by_visible_text("Most slowed first")
    assert "-40%" in page.one("#cases tbody tr").text
    links = page.all("#cases .link")
    assert {link.text for link in links} >= {"c0", "c1"}
    for link in links:
        link.click()
        assert page.one("#case h3").text == link.text
        assert page.is_sound()


def test_a_year_of_history_with_its_changes(page, tmp_path):
    nights = tmp_path / "nights"
    for day in range(365):
        content = night(day, (1000 if day < 100 else 800 if day < 350 else 600) + day % 7)
        content["environment"]["variables"]["NCCL_ALGO"] = MARKUP if day >= 350 else "Ring"
        save(nights / str(day), content)
    assert isograd("accept", nights, nights / "102", "--reason", MARKUP).returncode == 0
    page.open(page_of(tmp_path, "compare", nights))
    rows = [row.text for row in page.all("#history tbody tr")]
    assert [row[:10] for row in rows] == ["2026-12-17", "2026-04-13", "2026-04-11"]
    assert ["speed worse" in row for row in rows] == [True, False, True]
    assert [MARKUP in row for row in rows] == [True, True, False]
    assert [mark.get_attribute("d").count("M") for mark in page.all("#track-speed .step")] == [2, 1]
    assert (len(page.all("#overall svg")), len(page.all("#track-memory svg")), page.all("img")) == (1, 1, [])
    assert page.is_sound()


def test_a_triage_draws_its_devices_and_links(page, tmp_path):
    done = run(tmp_path, "--world", 4, "--model", "mlp-tiny", "--inject", "bit-flip@0,slow-link@1-2", command="triage")
    page.open(done.folder / "report.html")
    assert page.is_sound()
    assert "--exclude=" in page.one("#triage pre").text
    titles = [title.get_attribute("textContent") for title in page.all("#cluster title")]
    assert titles == ["rank 0: corrupt", "rank 1: sound", "rank 2: sound", "rank 3: sound"]
    assert "slow" in page.one("#links tbody tr").text
    assert not page.all("#matrix")


def test_a_tuning_draws_speed_against_memory(page, tmp_path):
    done = run(tmp_path, "--model", "mlp-tiny", "--world", 2, "--budget", 4, command="tune")
    page.open(done.folder / "report.html")
    assert page.is_sound()
    assert len(page.all("#trade circle")) == len(done.cases[0]["tune"]["layouts"]) > 1
    assert "--global-batch-size" in page.one("#flags").text
