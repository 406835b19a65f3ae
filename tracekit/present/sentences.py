"""The one place where facts become text."""

import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tracekit.diagnosis.facts import Fact, Period
from tracekit.present.clock import clock_range, clock_time
from tracekit.present.numbers import count, duration, percent, series, size

_BY_ENDING = {"_at_ns": clock_time, "_ns": duration, "share": percent, "_bytes": size}


class _Wording(string.Formatter):
    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        item = kwargs[str(key)]
        return next((as_text(item) for ending, as_text in _BY_ENDING.items() if str(key).endswith(ending)), item)

    def format_field(self, value: Any, format_spec: str) -> str:
        match value:
            case Fact():
                return word(value)
            case Period():
                return clock_range(value.start_ns, value.end_ns)
            case list():
                return series(self.format_field(item, "") for item in value)
            case tuple():
                return " ".join(self.format_field(item, "") for item in value)
        is_noun = format_spec[-2:].isalpha() and len(format_spec) > 1
        return count(value, format_spec) if is_noun else format(value, format_spec)


def word(fact: Fact) -> str:
    return _Wording().vformat(fact.template, (), fact.values).strip()


def word_each(facts: Iterable[Fact]) -> list[str]:
    return [word(fact) for fact in facts]
