"""The answer, which comes first: the verdict, a few figures against their targets, and a card for each finding."""

from typing import Any

from markupsafe import Markup

from tracekit.diagnosis.facts import Group
from tracekit.present.clock import clock_range
from tracekit.present.diagnosis import attainment_in_words, before_and_after, viewpoint_in_words
from tracekit.present.fleet import MOST_INSTANCES_SHOWN, PACE_EXPLAINED, instance_rows
from tracekit.present.numbers import count, duration, percent, within
from tracekit.present.results import Diagnosis, Finding
from tracekit.present.terms import METRIC_TERMS, cause_term
from tracekit.present.views.markup import bullets, command, element, folded, table, term
from tracekit.present.views.page import Page

_MOST_NAMED = 3


class Links:
    """How a card names things. These are plain text; the screen's can be clicked."""

    def request(self, request_id: str) -> Markup:
        return Markup.escape(request_id)

    def victims(self, finding: Finding) -> list[Markup]:
        return []

    def instance(self, instance: str, name: str) -> Markup:
        return Markup.escape(name)

    def period(self, start_ns: int, end_ns: int) -> Markup:
        return Markup.escape(clock_range(start_ns, end_ns))

    def group(self, group: Group) -> Markup:
        return Markup.escape(f"no {group.attribute}" if group.value is None else f"{group.attribute}={group.value}")


def summary(diagnosis: Diagnosis) -> Markup:
    verdict = element("p", diagnosis.verdict, css_class="tk-verdict")
    return verdict + element("div", *_figures(diagnosis), css_class="tk-tiles")


def cards(diagnosis: Diagnosis, links: Links) -> Markup:
    parts = [_card(diagnosis, finding, links) for finding in diagnosis.findings]
    if diagnosis.problems:
        damage = element("b", "The trace is damaged"), bullets(diagnosis.problems)
        parts.insert(0, element("div", *damage, css_class="tk-card"))
    if not diagnosis.findings:
        parts.append(element("p", "No cause stands out."))
    preliminaries = [f"{check.name}: {check.summary}" for check in diagnosis.checks[:3]]
    if diagnosis.cannot_tell:
        title = f"{count(len(diagnosis.cannot_tell), 'thing')} that this trace cannot tell, and its own checks"
        parts.append(folded(title, bullets([*diagnosis.cannot_tell, *preliminaries])))
    parts.append(element("p", "A dashed outline, a ~ or the word “about” marks an estimate.", css_class="tk-hint"))
    return Markup("").join(parts)


def show_answer(page: Page, diagnosis: Diagnosis) -> None:
    """For a page that has no tables of its own."""
    page.add(summary(diagnosis) + cards(diagnosis, Links()))
    if len(diagnosis.instances) > 1:
        headers, body = instance_rows(diagnosis.instances, lambda cause: cause_term(cause).words)
        hint = element("p", PACE_EXPLAINED * ("pace" in headers), css_class="tk-hint")
        shown = table(headers, body, left=(0, len(headers) - 1)) + hint
        page.add(shown if len(body) <= MOST_INSTANCES_SHOWN else folded(count(len(body), "instance"), shown))


def _figures(diagnosis: Diagnosis) -> list[Markup]:
    metrics, met, tiles = diagnosis.metrics, diagnosis.targets, []
    if met:
        outcome = "found" if met["violated"] else "" if met["undecided"] else "clear"
        caption = f"{met['violated']:,} missed" + f", {met['undecided']:,} undecided" * bool(met["undecided"])
        tiles.append(_tile("Within target", attainment_in_words(met), caption, outcome))
    # A target on single gaps is one on each request's worst.
    gaps = ("worst_gap", "itl") if metrics["worst_gap_ms"] else ("itl", "itl")
    for name, target in (("ttft", "ttft"), ("tpot", "tpot"), gaps, ("e2e", "")):
        tiles.append(_latency_tile(metrics, name, (met or {}).get(target)))
    if metrics["requests"] is not None:
        statuses = ", ".join(f"{number:,} {status}" for status, number in metrics["statuses"].items())
        tiles.append(_tile("Requests", f"{metrics['requests']:,}", f"{statuses} {viewpoint_in_words(metrics)}"))
    return tiles


def _latency_tile(metrics: dict[str, Any], name: str, target: dict[str, Any] | None) -> Markup:
    """It is coloured by its p99, if that is surely on one side of the target."""
    if not (figures := metrics[f"{name}_ms"]):
        return _tile(term(METRIC_TERMS[name]), "unknown", "not recorded")
    ranges = metrics.get("ranges", {}).get(f"{name}_ms") or {p: (ms, ms) for p, ms in figures.items()}
    caption, outcome, (low_ms, high_ms) = f"p50 {within(*ranges['p50'])}", "", ranges["p99"]
    if target:
        caption = Markup("target {}<br>{}").format(duration(target["target_ms"] * 1e6), caption)
        is_within = high_ms is not None and high_ms <= target["target_ms"]
        outcome = "clear" if is_within else "found" if low_ms >= target["target_ms"] else ""
    return _tile(term(METRIC_TERMS[name]) + ", p99", within(low_ms, high_ms), caption, outcome)


def _tile(title: str, figure: str, caption: str, outcome: str = "") -> Markup:
    mark = {"found": "✗ ", "clear": "✓ "}.get(outcome, "")
    parts = element("span", title), element("b", mark + figure), element("span", caption)
    return element("div", *parts, css_class=f"tk-tile-{outcome}" if outcome else "")


def _card(diagnosis: Diagnosis, finding: Finding, links: Links) -> Markup:
    names = {one["instance"]: one["name"] for one in diagnosis.instances}
    places = [links.instance(one, names.get(one, one)) for one in finding.instances[:_MOST_NAMED]]
    if (num_others := len(finding.instances) - _MOST_NAMED) > 0:
        places.append(Markup("and {:,} more").format(num_others))

    def groups(found: list[Group], of_what: str) -> list[Markup]:
        return [links.group(one) + f" ({percent(one.share)} of the {of_what})" for one in found[:_MOST_NAMED]]

    listed = Markup(", ").join
    lines = {
        "What": "" if finding.summary in diagnosis.verdict else finding.summary,
        "Where": listed(places) * (len(names) > 1),
        "When": finding.start_ns and finding.end_ns and links.period(finding.start_ns, finding.end_ns),
        "Caused by": listed([*groups(finding.culprit_groups, "blame"), *map(links.request, finding.culprits)]),
        "Hit hardest": listed([*groups(finding.victim_groups, "loss"), *links.victims(finding)]),
        "Next move": element("b", finding.advice),
        "Its price": finding.trade_off,
    }
    replayed = []
    if advised := finding.recommendation:
        replayed = [command(advised.flags), table(*before_and_after(advised), left=(0, 4)), bullets(advised.warnings)]
    evidence = ((item.basis, item.text, ", ".join(item.span_ids[:2])) for item in finding.evidence)
    cost = element("span", f"cost requests about {duration(finding.cost_ns)}", element("code", finding.cause))
    return element(
        "div",
        element("h3", term(cause_term(finding.cause)), cost),
        element("dl", *(element("dt", name) + element("dd", text) for name, text in lines.items() if text)),
        *replayed,
        folded("Evidence", table(["basis", "", "spans"], evidence, left=(0, 1, 2))),
        css_class="tk-card tk-finding",
    )
