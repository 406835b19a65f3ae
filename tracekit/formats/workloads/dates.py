"""A column of timestamps, however it is spelled. A spelling that could mean two loads is refused."""

import re
from decimal import Decimal
from itertools import pairwise

from tracekit.errors import TracekitError

Cells = list[tuple[str, str]]
"""Where each timestamp is, such as "line 2", and its text."""

_NUMBER = re.compile(r"\d{1,19}([.,]\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
_UNITS_NS = (10**9, 10**6, 10**3, 1)
_EPOCH_S = (10**9, 2_200_000_000)  # From 2001 to 2039. A large number that is no such time counts something else.
_SERIAL_DAYS = (36_526, 55_000)  # A spreadsheet's count of days, from 2000 to 2050.
_COMPACT_DAY = r"(20\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])"
_COMPACT = re.compile(_COMPACT_DAY + r"[T_. -]?([01]\d|2[0-3]):?([0-5]\d)(?::?([0-5]\d)[.,]?(\d*))?(Z|[+-]\d\d:?\d\d)?")
_COMPACT_WITHOUT_MINUTES = re.compile(_COMPACT_DAY + r"([01]\d|2[0-3])?")
_COMPACT_SHORT_YEAR = re.compile(r"[1-3]\d(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])[0-5]\d[0-5]\d")
_TIME = r"[T ,]+(\d\d?:\d\d.*)"
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)" + _TIME)
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)" + _TIME)
_MONTH_NAMED = re.compile(r"(?=.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(?=.*\d{4}).*\d:\d\d.*", re.I)


def parse_times_ns(cells: Cells, plain_unit_ns: int) -> list[int]:
    """A number too small to count from 1970 is in the layout's own unit, `plain_unit_ns`."""
    texts = [text for _, text in cells]
    if texts and all(map(_COMPACT_SHORT_YEAR.fullmatch, texts)):
        raise _doubt(cells[0], "a date with a two-digit year, or another count; write it like 2023-11-16 18:15:46")
    if texts and all(map(_COMPACT_WITHOUT_MINUTES.fullmatch, texts)):
        raise _doubt(cells[0], "a count, or a date with no minutes; write it like 2023-11-16 18:15:46, or count from 0")
    if all(map(_NUMBER.fullmatch, texts)) and not (texts and all(map(_COMPACT.fullmatch, texts))):
        return _counts_ns(cells, plain_unit_ns) if cells else []
    orders = (True, False) if any(map(_YEAR_LAST.fullmatch, texts)) else (True,)
    readings = [_read([_year_first(text, is_day_first) for text in texts]) for is_day_first in orders]
    whole = [[ns for ns in reading if ns is not None] for reading in readings if None not in reading]
    if not whole:
        where, text = cells[max(reading.index(None) for reading in readings)]
        raise TracekitError(
            f"{where}: TIMESTAMP must be a date and time like 2023-11-16 18:15:46.68, or a number in every "
            f"row, not {text[:40]!r}"
        )
    # Only the gaps matter, and within one day they are the same either way.
    for cell, first_ns, second_ns in zip(cells, whole[0], whole[-1], strict=True):
        if first_ns - whole[0][0] != second_ns - whole[-1][0]:
            raise _doubt(cell, "day-first or month-first; put the year first")
    return whole[0]


def _counts_ns(cells: Cells, plain_unit_ns: int) -> list[int]:
    with_commas = [cell for cell in cells if "," in cell[1]]
    if with_commas and all(_GROUPED.fullmatch(text) for _, text in with_commas):
        raise _doubt(with_commas[0], "a decimal or thousands; write it with a point, or with no separator")
    numbers = [Decimal(text.replace(",", ".")) for _, text in cells]
    least, most = min(numbers), max(numbers)
    # Spreadsheets save CSV, whose unit is seconds. In JSON, only a few milliseconds with fractions look like days.
    is_csv = plain_unit_ns == 10**9
    is_like_days = most - least < 366 if is_csv else most - least < 31 and any(number % 1 for number in numbers)
    if _SERIAL_DAYS[0] <= least < _SERIAL_DAYS[1] and least < most and is_like_days:
        unit = "seconds" if is_csv else "milliseconds"
        advice = "save the column as dates and times, or count from 0"
        raise _doubt(cells[0], f"a spreadsheet's date, in days since 1900, or {unit}; {advice}")
    for smaller, larger in pairwise(sorted(numbers)):
        if larger >= _EPOCH_S[0] and larger > 100 * smaller:
            raise _doubt(cells[numbers.index(larger)], f"in another unit than {smaller}; use one for every row")
    unit_ns = next((unit for unit in _UNITS_NS if _EPOCH_S[0] <= least * unit / 10**9 < _EPOCH_S[1]), None)
    if unit_ns is None and least * plain_unit_ns < _EPOCH_S[0] * 10**9:  # From a start, or a monotonic clock's.
        unit_ns = plain_unit_ns
    if unit_ns is None or (least >= _EPOCH_S[0] and any(text.startswith("0") for _, text in cells)):
        raise _doubt(
            cells[0], "a date or a count in some other unit; write it like 2023-11-16 18:15:46, or count from 0"
        )
    return [round(number * unit_ns) for number in numbers]


def _doubt(cell: tuple[str, str], readings: str) -> TracekitError:
    return TracekitError(f"{cell[0]}: the timestamp {cell[1][:40]!r} could be {readings}")


def _year_first(text: str, is_day_first: bool) -> str | None:
    if found := _COMPACT.fullmatch(text):
        year, month, day, hour, minute, second, fraction, zone = found.groups("")
        time = f"{hour}:{minute}:{second or '00'}.{fraction or 0}{zone}"
    elif found := _YEAR_FIRST.fullmatch(text):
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
