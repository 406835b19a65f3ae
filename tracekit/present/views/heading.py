"""What a walk or a report is of. A verdict means little without it."""

from collections.abc import Sequence
from dataclasses import replace

from markupsafe import Markup

from tracekit.analysis.selecting import describe
from tracekit.diagnosis.facts import Fact, first_few
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.scope import Scope
from tracekit.present.clock import clock_range
from tracekit.present.numbers import count, duration
from tracekit.present.results import Diagnosis
from tracekit.present.sentences import word
from tracekit.present.views.markup import element

_TARGETS = {"ttft": "first token", "tpot": "mean gap", "itl": "every gap"}


def heading(
    diagnosis: Diagnosis, targets: Targets, *, models: Sequence[str], scope: Scope, baseline: str | None, is_live: bool
) -> Markup:
    """Only a live page can read the rest of the trace, so only there can a filter be removed."""
    names = [one["name"] for one in diagnosis.instances]
    timed = [one for one in diagnosis.instances if one["start_ns"] is not None]
    edges_ns = timed and (min(one["start_ns"] for one in timed), max(one["end_ns"] for one in timed))
    facts = {
        "Model": ", ".join(models),
        count(len(names), "instance"): word(Fact("{names}", names=first_few(sorted(names)))),
        "Period": clock_range(*edges_ns, with_date=True) if edges_ns else "not recorded",
        "Targets": ", ".join(f"{_TARGETS[name]} {duration(ms * 1e6)}" for name, ms in targets.given.items()) or "none",
        "Baseline": baseline,
    }
    shown = (element("div", element("span", name), text) for name, text in facts.items() if text)
    template = '<button class="tk-chip" data-action="unscope:{0}" aria-label="Remove {1}">{1} ✕</button>'
    chips = [
        (Markup(template).format(name, words) if is_live else element("b", words, css_class="tk-filter")) + " "
        for name, words in _filters(scope).items()
    ]
    narrowed = element("p", "Only requests ", *chips, "The rest of the trace is not judged.")
    return element("div", *shown, css_class="tk-heading") + (narrowed if chips else Markup(""))


def _filters(scope: Scope) -> dict[str, str]:
    parts = {
        "places": Scope(places=scope.places),
        "time": Scope(since_ns=scope.since_ns, until_ns=scope.until_ns),
        **{f"label {name}": Scope(labels={name: values}) for name, values in scope.labels.items()},
    }
    return {name: words for name, part in parts.items() if (words := describe(part))}


def without_filter(scope: Scope, name: str) -> Scope:
    if name == "places":
        return replace(scope, places=())
    if name == "time":
        return replace(scope, since_ns=None, until_ns=None)
    return replace(scope, labels={label: values for label, values in scope.labels.items() if f"label {label}" != name})
