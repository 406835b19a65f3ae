"""What a walk or a report is of. A verdict means little without it."""

from collections.abc import Sequence

from markupsafe import Markup

from tracekit.diagnosis.facts import Fact, first_few
from tracekit.diagnosis.targets import Targets
from tracekit.present.clock import clock_range
from tracekit.present.numbers import count, duration
from tracekit.present.results import Diagnosis
from tracekit.present.sentences import word
from tracekit.present.views.markup import element


def heading(
    diagnosis: Diagnosis, targets: Targets, *, models: Sequence[str], selection: str, baseline: str | None
) -> Markup:
    """`selection` is in words to follow "requests", and empty for the whole trace."""
    names = [one["name"] for one in diagnosis.instances]
    timed = [one for one in diagnosis.instances if one["start_ns"] is not None]
    edges_ns = timed and (min(one["start_ns"] for one in timed), max(one["end_ns"] for one in timed))
    facts = {
        "Model": ", ".join(models),
        count(len(names), "instance"): word(Fact("{names}", names=first_few(sorted(names)))),
        "Period": clock_range(*edges_ns, with_date=True) if edges_ns else "not recorded",
        "Targets": ", ".join(f"{name.upper()} {duration(ms * 1e6)}" for name, ms in targets.given.items()) or "none",
        "Baseline": baseline,
    }
    shown = (element("div", element("span", name), text) for name, text in facts.items() if text)
    narrowed = element("p", f"Only requests {selection}. The rest of the trace is not judged.", css_class="tk-filter")
    return element("div", *shown, css_class="tk-heading") + (narrowed if selection else Markup(""))
