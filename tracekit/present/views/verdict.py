"""The top of the walk: the verdict, the findings, and the strip for picking a time window."""

from collections.abc import Callable

from markupsafe import Markup

from tracekit.present.charts import timeline
from tracekit.present.diagnosis import attainment_in_words, before_and_after
from tracekit.present.fleet import MOST_INSTANCES_SHOWN, PACE_EXPLAINED, instance_rows
from tracekit.present.numbers import count, duration, within
from tracekit.present.results import Diagnosis, Finding
from tracekit.present.views.markup import bullets, element, folded, request_link, table
from tracekit.present.views.page import Context, Page
from tracekit.store.database import value

_OVERVIEW_BINS = 240
_LATENCIES = {"ttft_ms": "TTFT", "itl_ms": "ITL", "worst_gap_ms": "worst gap", "e2e_ms": "end-to-end"}


def verdict(context: Context) -> None:
    show_diagnosis(
        context.page, context.diagnosis, lambda culprit: request_link(_request_no(context, culprit), culprit)
    )


def show_diagnosis(page: Page, diagnosis: Diagnosis, link_to: Callable[[str], Markup] = Markup.escape) -> None:
    page.say(diagnosis.verdict, css_class="tk-verdict")
    if diagnosis.problems:
        page.add(element("div", element("b", "The trace is damaged"), bullets(diagnosis.problems), css_class="tk-card"))
    for finding in diagnosis.findings:
        page.add(_card(diagnosis, finding, link_to))
    metrics = diagnosis.metrics
    statuses = ", ".join(f"{number:,} {status}" for status, number in metrics["statuses"].items())
    tiles = [] if metrics["requests"] is None else [_tile(f"{metrics['requests']:,}", f"requests: {statuses}")]
    for name, label in _LATENCIES.items():
        shown = " / ".join(duration(metrics[name][p] * 1e6) for p in ("p50", "p99")) if metrics[name] else "unknown"
        if ranges := metrics.get("ranges", {}).get(name):
            shown = " / ".join(within(*ranges[p]) for p in ("p50", "p99"))
        tiles.append(_tile(shown, f"{label}, p50 / p99"))
    if diagnosis.targets:
        missed = f"within target; {diagnosis.targets['violated']:,} missed"
        tiles.append(_tile(attainment_in_words(diagnosis.targets), missed))
    page.add(element("div", *tiles, css_class="tk-tiles"))
    if len(diagnosis.instances) > 1:
        headers, body = instance_rows(diagnosis.instances)
        shown = table(headers, body, left=(0, len(headers) - 1)) + element(
            "p", PACE_EXPLAINED * ("pace" in headers), css_class="tk-hint"
        )
        page.add(shown if len(body) <= MOST_INSTANCES_SHOWN else folded(count(len(body), "instance"), shown))
    page.say("A dashed outline, a ~ or the word “about” marks an estimate.", css_class="tk-hint")
    preliminaries = [f"{check.name}: {check.summary}" for check in diagnosis.checks[:3]]
    if diagnosis.cannot_tell:
        summary = f"{count(len(diagnosis.cannot_tell), 'thing')} that this trace cannot tell"
        page.add(folded(summary, bullets([*diagnosis.cannot_tell, *preliminaries])))


def overview(context: Context) -> None:
    scope = context.scope
    peaks = context.query(f"""
        SELECT
            'TTFT, at arrival' AS kind,
            {scope.seconds("arg_max(start_ns, ttft_ns)")} AS at_s, max(ttft_ns) / 1e6 AS ms
        FROM requests WHERE ttft_ns IS NOT NULL GROUP BY {scope.bin("start_ns", _OVERVIEW_BINS)}
        UNION ALL
        SELECT 'gap between tokens', {scope.seconds("arg_max(time_ns - gap_ns // 2, gap_ns)")}, max(gap_ns) / 1e6
        FROM _gaps GROUP BY {scope.bin("time_ns", _OVERVIEW_BINS)}
    """)
    if peaks.empty:
        context.page.say_empty("No token times are in this trace, so there is no timeline to pick from.")
    else:
        context.page.draw(timeline.overview(peaks, scope.domain_s))


def _tile(figure: str, caption: str) -> Markup:
    return element("div", element("b", figure), element("span", caption))


def _card(diagnosis: Diagnosis, finding: Finding, link_to: Callable[[str], Markup]) -> Markup:
    lines = [] if finding.summary in diagnosis.verdict else [("What", Markup.escape(finding.summary))]
    if finding.culprits:
        lines.append(("Culprits", Markup(", ").join(map(link_to, finding.culprits))))
    lines += [("Next move", element("b", finding.advice)), ("Its price", Markup.escape(finding.trade_off))]
    replayed = []
    if advised := finding.recommendation:
        replayed = [
            element("code", advised.flags),
            table(*before_and_after(advised), left=(0, 4)),
            bullets(advised.warnings),
        ]
    evidence = ((item.basis, item.text, ", ".join(item.span_ids[:2])) for item in finding.evidence)
    return element(
        "div",
        element("div", element("b", finding.cause), f" cost requests about {duration(finding.cost_ns)}"),
        element("dl", *(element("dt", name) + element("dd", text) for name, text in lines)),
        *replayed,
        folded("Evidence", table(["basis", "", "spans"], evidence, left=(0, 1, 2))),
        css_class="tk-card",
    )


def _request_no(context: Context, request_id: str) -> int:
    """Of several with this id, the one most to blame."""
    query = """
        SELECT request_no FROM _requests LEFT JOIN _harm('_selected', 0, 9223372036854775807) USING (request_no)
        WHERE request_id = ? ORDER BY interference_ns DESC NULLS LAST, request_no LIMIT 1
    """
    namesakes = value(context.db, "SELECT list(request_no) FROM _requests WHERE request_id = ?", request_id)
    return int(namesakes[0] if len(namesakes) == 1 else value(context.db, query, request_id))
