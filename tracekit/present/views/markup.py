"""HTML in which text stays text: whatever is not already `Markup` is escaped."""

import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from tracekit.present.diagnosis import OUTCOME_WORDS
from tracekit.present.terms import CAUSE_TERMS, Term


def element(name: str, *children: object, css_class: str = "") -> Markup:
    opening = Markup('<{} class="{}">').format(name, css_class) if css_class else Markup("<{}>").format(name)
    return opening + Markup("").join(children) + Markup("</{}>").format(name)  # type: ignore[arg-type]


def link(action: str, label: str) -> Markup:
    return Markup('<button class="tk-link" data-action="{}">{}</button>').format(action, label)


def request_link(request_no: int, request_id: str) -> Markup:
    return link(f"request:{int(request_no)}", request_id)


def term(named: Term) -> Markup:
    return Markup('<abbr title="{}">{}</abbr>').format(named.meaning, named.words)


def in_words(text: str) -> Markup:
    """A check ends with the identifiers of the causes to see."""
    said, see, causes = text.rpartition(" See ")
    names = re.split(r"(\w+)", causes)
    named = (term(CAUSE_TERMS[one]) if see and one in CAUSE_TERMS else one for one in names)
    return Markup("").join([said, see, *named])


def command(text: str) -> Markup:
    return Markup('<div class="tk-command"><code>{}</code><button class="tk-copy">Copy</button></div>').format(text)


def badge(outcome: str) -> Markup:
    return element("span", OUTCOME_WORDS[outcome], css_class=f"tk-badge tk-{outcome}")


def bullets(items: Iterable[object]) -> Markup:
    return element("ul", *(element("li", item) for item in items))


def folded(summary: str, *children: object) -> Markup:
    return element("details", element("summary", summary), *children)


def table(headers: Sequence[str], body: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)) -> Markup:
    def line(cell_name: str, cells: Sequence[object]) -> Markup:
        aligned = (element(cell_name, c, css_class="tk-left" if i in left else "") for i, c in enumerate(cells))
        return element("tr", *aligned)

    lines = [line("th", headers)] * any(headers) + [line("td", cells) for cells in body]
    return element("div", element("table", *lines, css_class="tk-table"), css_class="tk-scroll")
