"""A column of timestamps, however it is spelled. A spelling that could mean two loads is refused."""

import re
from decimal import Decimal

from tracekit.errors import TracekitError

_NUMBER = re.compile(r"\d{1,19}(\.\d+)?")
# Seconds since 1970 reach this in the year 5138, and milliseconds passed it in 1973.
_UNITS_NS = ((10**11, 10**9), (10**14, 10**6), (10**17, 10**3), (10**19, 1))
_TIME = r"[T ,]+(\d\d?:\d\d.*)"
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)" + _TIME)
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)" + _TIME)
_MONTH_NAMED = re.compile(r"(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(?=.*\d{4}).*\d:\d\d.*", re.I)


def parse_times_ns(cells: list[tuple[int, str]]) -> list[int]:
    """`cells` are line numbers and their text."""
    texts = [text for _, text in cells]
    if all(map(_NUMBER.fullmatch, texts)):
        numbers = list(map(Decimal, texts))
        unit_ns = next(unit_ns for limit, unit_ns in _UNITS_NS if min(numbers, default=0) < limit)
        return [int(number * unit_ns) for number in numbers]
    orders = (True, False) if any(map(_YEAR_LAST.fullmatch, texts)) else (True,)
    readings = [_read([_year_first(text, is_day_first) for text in texts]) for is_day_first in orders]
    whole = [[ns for ns in reading if ns is not None] for reading in readings if None not in reading]
    if not whole:
        number, text = cells[max(reading.index(None) for reading in readings)]
        raise TracekitError(
            f"line {number}: TIMESTAMP must be a date and time like 2023-11-16 18:15:46.68, or a number in every "
            f"row, not {text[:40]!r}"
        )
    # Only the gaps matter, and within one day they are the same either way.
    for (number, text), first_ns, second_ns in zip(cells, whole[0], whole[-1], strict=True):
        if first_ns - whole[0][0] != second_ns - whole[-1][0]:
            raise TracekitError(f"line {number}: {text[:40]!r} could be day-first or month-first; put the year first")
    return whole[0]


def _year_first(text: str, is_day_first: bool) -> str | None:
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day, time = found.groups()
    elif found := _YEAR_LAST.fullmatch(text):
        day, month, year, time = found.groups()
        day, month = (day, month) if is_day_first else (month, day)
    else:
        return text if _MONTH_NAMED.fullmatch(text) else None
    year = f"20{year}"[-4:]
    return f"{year}-{month:0>2}-{day:0>2} {time.replace(',', '.')}" if int(month) <= 12 else None


def _read(texts: list[str | None]) -> list[int | None]:
    import pandas as pd  # Slow to import, and `--help` has no use for it.

    times = pd.to_datetime(pd.Series(texts), format="mixed", utc=True, errors="coerce")
    return [time.as_unit("ns").value if not pd.isna(time) and 1970 <= time.year <= 2200 else None for time in times]
