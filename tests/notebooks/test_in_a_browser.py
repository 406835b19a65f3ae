"""Real JupyterLab, and the report, in headless Chromium."""

import os
import re
import socket
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect

import tracekit
from tests.conftest import ROOT
from tests.support.paper import one_stall

SAMPLE = ROOT / "sample_traces" / "prefill_interference.jsonl.gz"
TOKEN = "only-for-this-test"


@pytest.fixture
def lab_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {**os.environ, "JUPYTER_TOKEN": TOKEN, **{name: str(tmp_path / name) for name in folders}}
    command = [sys.executable, "-m", "tracekit", "lab", SAMPLE, "--no-browser", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/?token={TOKEN}"
        finally:
            server.terminate()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def follow_the_stall_to_its_culprit(area):
    """Clicks the tallest gap of the request on show, and then the first member of its step."""
    gaps = area.locator('path[aria-label^="gap before token"]')
    expect(gaps.first).to_be_visible()
    heights = gaps.evaluate_all("marks => marks.map(mark => mark.getBoundingClientRect().height)")
    gaps.nth(heights.index(max(heights))).click()
    longest = tracekit.open(SAMPLE).sql("FROM requests ORDER BY input_tokens DESC").iloc[0]
    step = area.locator(".tk-step").first
    expect(step).to_contain_text(f"{longest.input_tokens:,} prompt tokens")
    step.locator(".tk-link").first.click()
    expect(area.locator("h4").first).to_have_text(f"Request {longest.request_id}")


def test_jupyterlab(lab_url, page):
    page.goto(lab_url)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
    expect(page.locator(".tk-verdict")).to_contain_text("froze")
    follow_the_stall_to_its_culprit(page)
    expect(page.get_by_text("Charts show the life of request long-")).to_be_visible()

    page.get_by_role("button", name="Clear selection").click()
    page.get_by_text("2. Cohorts").click()
    cells = page.locator('path[aria-label^="cohort of"]')
    expect(cells.first).to_be_visible()
    num_cells = cells.count()
    page.locator(".tk-verdict").scroll_into_view_if_needed()
    strip = page.locator(".tk-chart svg").first.bounding_box()
    middle = strip["y"] + strip["height"] / 2
    page.mouse.move(strip["x"] + 0.11 * strip["width"], middle)
    page.mouse.down()
    page.mouse.move(strip["x"] + 0.16 * strip["width"], middle, steps=5)
    page.mouse.up()
    expect(page.get_by_text(re.compile(r"Charts show \d\d:\d\d:.* Findings cover the whole run"))).to_be_visible()
    expect(cells).not_to_have_count(num_cells)
    cells.first.click(position={"x": 6, "y": 6})
    expect(page.get_by_text("of the cohort's")).to_be_visible()

    page.get_by_label("TTFT target").fill("500")
    page.keyboard.press("Enter")
    expect(page.locator(".tk-card").filter(has_text="long_prompts")).to_be_visible()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    tracekit.open(SAMPLE).report(path := tmp_path_factory.mktemp("report") / "report.html")
    return path.as_uri()


def test_the_report(page, report):
    page.goto(report)
    num_charts = page.locator(".tk-chart").count()
    assert num_charts > 10
    expect(page.locator(".tk-chart svg")).to_have_count(num_charts)
    follow_the_stall_to_its_culprit(page.locator("#request"))
    page.locator('path[aria-label^="cohort of"]').first.click(position={"x": 6, "y": 6})
    expect(page.locator("#cohorts")).to_contain_text("of the cohort's")


def test_the_report_fits_a_phone_and_its_charts_line_up(page, report):
    page.goto(report)
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            """width => {
                const charts = [...document.querySelectorAll(".tk-chart")];
                const plots = charts.map(chart => chart.querySelector("svg .background")?.getBoundingClientRect());
                return document.documentElement.scrollWidth <= width && plots.every(
                    plot => plot && Math.abs(plot.left - plots[0].left) < 5 && plot.right <= width
                ) && plots[0].width > width / 2;
            }""",
            arg=width,
        )
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("#verdict").get_by_text("Worst hit")).to_be_visible()


def test_text_from_a_trace_stays_text_in_the_report(page, tmp_path):
    hostile = """</script><img src="http://127.0.0.1:9/x" onerror=alert(1)>'"{{0}}"""
    paper = one_stall(run=hostile)
    for span in paper.spans:
        if span.name == "request":
            span.attributes["gen_ai.response.id"] += hostile
    tracekit.open(paper.write(tmp_path / "t.jsonl")).report(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"Run {hostile}")
    page.locator("#time .mark-rect.role-mark path").last.hover()
    expect(page.locator("#vg-tooltip-element")).to_contain_text(hostile)
    page.locator("#verdict .tk-link").first.click()
    expect(page.locator("#request h4")).to_have_text(f"Request r1{hostile}")
    assert page.locator("img").count() == 0
