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
from tests.notebooks.test_every_source import SPANS
from tests.support.fleets import one_bad_minute
from tests.support.paper import EPOCH_NS, one_stall
from tracekit.present.clock import clock_range

SAMPLES = ROOT / "sample_traces"
BAD_MINUTE = clock_range(EPOCH_NS + 730 * 10**9, EPOCH_NS + 760 * 10**9)[:5]
TOKEN = "only-for-this-test"


@pytest.fixture(scope="module")
def fleet_file(tmp_path_factory):
    return one_bad_minute(tmp_path_factory.mktemp("fleet") / "fleet.jsonl")


@pytest.fixture
def lab_url(tmp_path, fleet_file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {**os.environ, "JUPYTER_TOKEN": TOKEN, **{name: str(tmp_path / name) for name in folders}}
    command = [sys.executable, "-m", "tracekit", "lab", fleet_file, "--no-browser", "--port", str(port)]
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


def click_the_tallest_gap(page):
    gaps = page.locator('[data-chart="life"] path[aria-label^="gap of"]')
    expect(gaps.first).to_be_visible()
    heights = gaps.evaluate_all("marks => marks.map(mark => mark.getBoundingClientRect().height)")
    gaps.nth(heights.index(max(heights))).click()


def drag_across_the_timeline(page, since_share, until_share):
    page.locator(".tk-timeline").scroll_into_view_if_needed()
    plot = page.locator(".tk-timeline svg .background").first.bounding_box()
    page.mouse.move(plot["x"] + since_share * plot["width"], plot["y"] + 40)
    page.mouse.down()
    page.mouse.move(plot["x"] + until_share * plot["width"], plot["y"] + 40, steps=4)
    page.mouse.up()


def find_the_minute_the_replica_the_tenant_and_a_victim(page):
    page.locator('[data-chart="timeline"] path[aria-label^="Incident"]').first.click()
    expect(page.locator(".tk-chips .tk-chip")).to_contain_text(BAD_MINUTE)
    expect(page.locator(".tk-selected")).to_contain_text(re.compile(r"Time lost onnode-2.*fromuser.id=bulk"))
    page.get_by_role("button", name="Instances", exact=True).click()
    expect(page.locator('[data-table="Instances"] td').first).to_have_text("node-2")
    page.get_by_role("button", name="Labels", exact=True).click()
    labels = page.locator('[data-table="Labels"]')
    expect(labels.locator("td").first).to_have_text("bulk")
    labels.get_by_role("button", name="acme").click()
    page.get_by_role("button", name="Requests", exact=True).click()
    page.locator('[data-table="Requests"] .tk-link').first.click()
    expect(page.locator(".tk-story")).to_contain_text(
        re.compile(r"^It (missed|lost).*on node-2.*user.id=acme.*4,000 tokens, user.id=bulk")
    )
    expect(page.locator(".tk-timeline")).to_be_in_viewport()

    click_the_tallest_gap(page)
    culprit = page.locator(".tk-step td .tk-link").first
    expect(page.locator(".tk-step td").nth(1)).to_have_text("bulk")
    culprit_id = culprit.text_content()
    expect(page.locator(f'[data-chart="close-up"] text[font-weight="bold"][aria-label="{culprit_id}"]')).to_be_visible()
    expect(page.locator('[aria-label="picked step"]')).to_have_count(1)
    culprit.click()
    expect(page.locator(".tk-life h4")).to_have_text(f"Request {culprit_id}")
    while (chips := page.locator(".tk-chips .tk-chip")).count():
        before = chips.count()
        chips.first.click()
        expect(chips).not_to_have_count(before)


def test_jupyterlab(lab_url, page):
    page.set_viewport_size({"width": 1400, "height": 1000})
    page.goto(lab_url)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
    find_the_minute_the_replica_the_tenant_and_a_victim(page)

    page.get_by_role("button", name="2. Cohorts").click()
    cells = page.locator('path[aria-label^="cohort of"]')
    expect(cells.first).to_be_visible()
    num_cells = cells.count()
    drag_across_the_timeline(page, 0.1, 0.3)
    expect(cells).not_to_have_count(num_cells)
    expect(page.locator(".tk-finding").first).to_have_class(re.compile("tk-outside"))
    page.get_by_label("Findings follow the selection").check()
    expect(page.locator(".tk-followed")).to_contain_text("No cause stands out")
    expect(page.locator(".tk-cards")).to_be_hidden()
    page.get_by_label("Findings follow the selection").uncheck()

    # After a reload, all that is asked of the kernel for some seconds is lost.
    page.keyboard.press("Control+s")
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
    page.add_init_script("""
        const send = WebSocket.prototype.send;
        WebSocket.prototype.send = function (data) {
            const text = typeof data === "string" ? data : new TextDecoder().decode(data);
            if (window.isKernelBack || !/"(needs|question)"/.test(text)) send.call(this, data);
        };
    """)
    page.reload()
    expect(page.locator(".tk-time[aria-busy]")).to_be_visible()
    page.evaluate("window.isKernelBack = true")
    expect(page.locator('[data-chart="timeline"] svg')).to_be_visible()
    expect(page.locator(".tk-brush")).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


@pytest.fixture(scope="module")
def report(tmp_path_factory, fleet_file):
    path = tmp_path_factory.mktemp("report") / "report.html"
    tracekit.open(fleet_file).report(path, slo_ttft_ms=500, test_advice=False)
    return path.as_uri()


def test_the_report(page, report):
    page.set_viewport_size({"width": 1100, "height": 900})
    page.goto(report)
    find_the_minute_the_replica_the_tenant_and_a_victim(page)
    page.get_by_role("button", name="4. Uneven streams").click()
    page.locator('[data-chart="timeline"] path[fill="#D55E00"]').last.click()
    expect(page.locator(".tk-chips .tk-chip")).to_contain_text(BAD_MINUTE)
    expect(page.locator(".tk-verdict")).to_contain_text("It was one of many prompts")
    expect(page.locator('[data-view="streams"] .tk-note')).to_be_empty()
    drag_across_the_timeline(page, 0.1, 0.3)
    expect(page.locator('[data-view="streams"] .tk-note')).to_contain_text("This shows the whole run")
    expect(page.locator(".tk-selected")).to_contain_text("open, 0 hurt")
    page.get_by_label("Request or trace id").fill("globex")
    page.keyboard.press("Enter")
    expect(page.locator(".tk-chips")).to_contain_text("user.id=globex")


def test_any_request_is_found_by_id_has_a_link_and_back_works(page, report, fleet_file):
    calm = tracekit.open(fleet_file).requests().iloc[17]
    page.goto(report)
    heading, box = page.locator(".tk-life h4"), page.get_by_label("Request or trace id")
    first = heading.text_content()
    box.fill(calm.trace_id.upper())
    box.press("Enter")
    expect(heading).to_have_text(f"Request {calm.request_id}")
    address = page.url
    assert address.endswith(f"#request={calm.request_id}")
    page.go_back()
    expect(heading).to_have_text(first)
    box.fill("nobody")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("No request has the id “nobody”")
    page.goto("about:blank")
    page.goto(address)
    expect(heading).to_have_text(f"Request {calm.request_id}")
    expect(heading).to_be_in_viewport()


def test_the_report_by_keyboard_alone(page, report):
    def tab_to(selector):
        expect(page.locator(selector).first).to_be_visible()
        for _ in range(150):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    page.goto(report)
    expect(page.locator(".tk-timeline svg")).to_be_visible()
    tab_to(".tk-timeline")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".tk-selected")).to_contain_text("open, 0 hurt")
    page.keyboard.press("Escape")
    tab_to('path[aria-label^="Incident"]')
    page.keyboard.press("Enter")
    expect(page.locator(".tk-selected")).to_contain_text("user.id=bulk")
    tab_to('[data-key="Requests by Worst gap"]')
    page.keyboard.press("Enter")
    expect(page.locator('[data-table="Requests"] [aria-sort="descending"]')).to_have_text("Worst gap")
    tab_to('[data-table="Requests"] .tk-link')
    page.keyboard.press("Enter")
    expect(page.locator(".tk-life h4")).to_be_focused()
    tab_to('.tk-story [data-action^="step:"]')
    page.keyboard.press("Enter")
    expect(page.locator(".tk-step")).to_be_focused()


def test_the_report_fits_a_phone_prints_whole_and_reads_in_both_themes(page, report):
    page.goto(report)
    page.get_by_role("button", name="4. Uneven streams").click()
    for width in (1100, 390):
        page.set_viewport_size({"width": width, "height": 900})
        page.wait_for_function(
            """width => {
                const charts = [...document.querySelectorAll(".tk-chart, .tk-frame")].filter(one => one.offsetWidth);
                const plots = charts.map(chart => chart.querySelector("svg .background")?.getBoundingClientRect());
                return document.documentElement.scrollWidth <= width && plots.length > 4 && plots.every(
                    plot => plot && Math.abs(plot.left - plots[0].left) < 5 && plot.right <= width
                ) && plots[0].width > width / 2 && plots[0].left < width / 3;
            }""",
            arg=width,
        )
    assert page.locator(".tk-bar").bounding_box()["height"] < 300

    for scheme, ink, paper in (("light", 0, 255), ("dark", 255, 18)):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator(".tk-timeline text").first).to_have_css("fill", f"rgb({ink}, {ink}, {ink})")
        expect(page.locator(".tk-bar")).to_have_css("background-color", f"rgb({paper}, {paper}, {paper})")

    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator(".tk-finding").first.get_by_text("measured").first).to_be_visible()
    expect(page.locator('[data-table="Labels"] table')).to_be_visible()
    expect(page.locator(".tk-chart:not(:has(svg))")).to_have_count(0)
    assert all(pane.is_visible() for pane in page.locator("[data-view]").all())


@pytest.mark.parametrize(("sample", "words"), [("host_stall", "The host paused"), ("kv_pressure", "It preempted")])
def test_the_worst_gap_leads_to_its_cause_when_that_is_no_prompt(page, tmp_path, sample, words):
    trace = tracekit.open(SAMPLES / f"{sample}.jsonl.gz")
    trace.report(path := tmp_path / "report.html", test_advice=False)
    victim_id = trace.sql("FROM requests ORDER BY worst_gap_ns DESC").request_id[0]
    page.goto(f"{path.as_uri()}#request={victim_id}")
    expect(page.locator(".tk-life h4")).to_be_focused()
    click_the_tallest_gap(page)
    expect(page.locator(".tk-step")).to_contain_text(words)


@pytest.mark.parametrize("source", ["pools", "vllm", "sglang", "sglang-stages", "client"])
def test_every_source_fills_the_screen_and_says_what_is_inferred(page, tmp_path, source):
    trace = tracekit.open(SPANS[source](tmp_path / "t.jsonl"))
    trace.report(path := tmp_path / "report.html", test_advice=False)
    page.goto(path.as_uri())
    for chart in ("timeline", "life", "close-up"):
        expect(page.locator(f'[data-chart="{chart}"] .mark-rect.role-mark path').nth(1)).to_be_attached()
    expect(page.locator(".tk-chart:not(:has(svg))")).to_have_count(0)
    drawn = page.locator(".tk-life h4").text_content().removeprefix("Request ")
    expect(page.locator('[data-view="request"] .tk-page')).to_contain_text(f"The worst served is {drawn}.")
    assert not re.search(r"undefined|NaN|null|\[object", page.locator("main").inner_text())
    is_inferred = "who held up whom is inferred" in page.locator(".tk-picture").text_content()
    assert is_inferred == (source != "pools")
    for step in trace.sql("FROM steps ORDER BY prompt_tokens DESC, step_no LIMIT 1").itertuples():
        page.goto(f"{path.as_uri()}#step={step.step_no}")
        expect(page.locator(".tk-step")).to_contain_text(f"{step.prompt_tokens:,} prompt tokens")
        expect(page.locator(".tk-step td .tk-link").first).to_be_visible()
    if source == "client":
        page.goto(f"{path.as_uri()}#request=chat-0")
        expect(page.locator(".tk-story")).to_contain_text("510 ms; about 500 ms of it was the prompt of long")


def test_text_from_a_trace_stays_text_in_the_report(page, tmp_path):
    hostile = """</script><img src="http://127.0.0.1:9/x" onerror=alert(1)>'"{{0}}"""
    paper = one_stall(run=hostile)
    for span in paper.spans:
        if span.name == "request":
            span.attributes["gen_ai.response.id"] += hostile
            span.attributes[hostile] = span.attributes["gen_ai.response.id"]
    tracekit.open(paper.write(tmp_path / "t.jsonl")).report(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"Run {hostile}")
    page.locator('[data-chart="close-up"] .mark-rect path[aria-label$="behind a prompt"]').first.hover()
    expect(page.locator("#vg-tooltip-element")).to_contain_text(hostile)
    page.locator('.tk-finding [data-action^="request:"]').first.click()
    expect(page.locator(".tk-life h4")).to_have_text(f"Request r1{hostile}")
    page.locator('.tk-story [data-action^="label:"]').click()
    page.reload()
    expect(page.locator(".tk-selected")).to_contain_text("1 open")
    assert page.locator("img").count() == 0
