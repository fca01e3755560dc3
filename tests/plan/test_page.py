"""The page in a real browser."""

import json
import os
import re
import shutil
import subprocess

import pytest

from hyperlaunch.plan.page import render_page
from hyperlaunch.plan.text import size_text
from tests.plan.planning import WIDE, plan_of

NAME = "<b>my & box</b>"
# Added to the page: it uses the buttons, and reports what the browser has laid out and loaded.
PROBE = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const shown = () => all("#memory .chart").map(chart => chart.offsetHeight > 0);
  const colours = () => all(".node span").map(cell => getComputedStyle(cell).backgroundColor);
  const groups = axis => {
    document.querySelector(`[data-axis=${axis}]`).click();
    return colours().map((colour, _, every) => every.indexOf(colour));
  };
  const stages = all("#memory button").map(button => (button.click(), shown()));
  console.log("PROBE" + JSON.stringify({
    stages, pp: groups("pp"), tp: groups("tp"),
    heading: document.querySelector("h1").textContent,
    peak: document.querySelector("#peak").textContent,
    areas: all("#memory .chart:not([hidden]) path").map(path => path.getBoundingClientRect().height > 0),
    rows: all("#timeline .compute").map(row => row.getBBox().width > 500),
    passes: all("#passes tr td:first-child").map(cell => cell.textContent),
    loaded: performance.getEntriesByType("resource").map(entry => entry.name),
    overflows: document.documentElement.scrollWidth > innerWidth,
  }) + "END");
});</script>"""


@pytest.fixture(scope="module")
def plan():
    return plan_of(*WIDE, "pp.stages=2", "tp.size=2", f"hardware.name='{NAME}'")


@pytest.mark.long
def test_the_page_names_no_other_file_and_keeps_text_as_text(plan):
    page = render_page(plan)
    assert re.findall(r"(?:src|href)=\"([^\"]*)|url\(|@import|http", page) == ["data:,"]
    assert NAME not in page


@pytest.mark.ranks
def test_the_page_works_in_a_browser_without_a_network(plan, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    (file := tmp_path / "plan.html").write_text(
        render_page(plan).replace("</body>", f"{PROBE}</body>"), "utf-8"
    )
    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-background-networking",
        "--no-proxy-server",
    ]
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--enable-logging=stderr",
        "--window-size=800,900",
    ]
    command = [
        browser,
        *flags,
        *offline,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        file.as_uri(),
    ]
    log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    (message,) = [line for line in log.splitlines() if ":CONSOLE" in line]  # an error would be another
    assert json.loads(re.search("PROBE(.*)END", message)[1]) == {
        "stages": [[True, False], [False, True]],
        "pp": [0, 1, 2, 3, 0, 1, 2, 3],
        "tp": [0, 0, 2, 2, 4, 4, 6, 6],
        "heading": f"{plan.num_parameters:,} parameters in bf16 on 8 x {NAME}",
        "peak": size_text(plan.fullest.peak_bytes),
        "areas": [True] * 5,
        "rows": [True, True],
        "passes": [report.name for report in plan.passes],
        "loaded": [],
        "overflows": False,
    }
