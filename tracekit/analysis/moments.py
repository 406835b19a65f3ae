"""A time as a user gives it, to nanoseconds since the epoch."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from numbers import Real
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tracekit.errors import TracekitError
from tracekit.present.clock import clock_range, clock_time

Moment = str | float | datetime | time | timedelta

# A smaller number is seconds into the run. As a time since the epoch, it would be before September 2001.
_LEAST_EPOCH_S = 10**9
_MOST_NS = 2**63 - 1
_EPOCH = datetime.fromtimestamp(0, UTC)
_UNITS_NS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86_400 * 10**9}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")
_LENGTH = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_CLOCK = re.compile(
    r"(?:(?P<day>\d{4}-\d\d-\d\d)[T ]\s*)?(?P<time>\d?\d:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r"\s*(?P<zone>[-+][\d:]+|[a-z][\w/+-]*)?",
    re.IGNORECASE,
)
_FORMS = (
    "a time of day (14:02:10), ISO 8601 (2026-09-21T14:02:10Z), epoch seconds, seconds into the run (90), "
    "or a length of time before the trace's end (15m)"
)


class Extent(NamedTuple):
    """A trace's first arrival and its last end."""

    start_ns: int
    end_ns: int


def moment_ns(moment: Moment, extent: Extent) -> int:
    """What has no zone is in the local one."""
    with suppress(ValueError, OverflowError, OSError):
        if abs(at_ns := _parsed_ns(moment, extent)) <= _MOST_NS:
            return at_ns
    raise TracekitError(f"cannot read {moment!r} as a time: give {_FORMS}")


def offset_ns(offset_s: float, extent: Extent) -> int:
    if not abs(offset_s) < _LEAST_EPOCH_S:
        raise TracekitError(f"a window is in seconds from the run's first arrival, not {offset_s}")
    return extent.start_ns + round(offset_s * 1e9)


def length_ms(text: str) -> float:
    """Such as 500 ms or 2s. A bare number is milliseconds."""
    number, unit = re.fullmatch(r"(.*?)\s*(ms|s|m)?", text.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    if not _NUMBER.fullmatch(number):
        raise TracekitError(f"cannot read {text!r} as a length of time, such as 500 ms or 2 s")
    return float(number) * _UNITS_NS[unit or "ms"] / 1e6


def _parsed_ns(moment: object, extent: Extent) -> int:
    match moment:
        case datetime():
            return _epoch_ns(moment) + getattr(moment, "nanosecond", 0)  # pandas keeps those.
        case time():
            return _time_of_day_ns(moment, None, extent)
        case timedelta():
            return extent.end_ns - abs(moment) // timedelta(microseconds=1) * 1000
        case str() | Real() | date():
            return _text_ns(str(moment).strip(), extent)
    raise ValueError(moment)


def _text_ns(text: str, extent: Extent) -> int:
    if _NUMBER.fullmatch(text):
        return _number_ns(Decimal(text), extent)
    if (lengths := _LENGTH.findall(text)) and not _LENGTH.sub("", text.removeprefix("-")):
        return extent.end_ns - round(sum(Decimal(number) * _UNITS_NS[unit] for number, unit in lengths))
    if not (parts := _CLOCK.fullmatch(text)):
        return _epoch_ns(datetime.fromisoformat(text))
    hours, rest = parts["time"].split(":", 1)
    zone, local_name = _zone(parts["zone"])
    clock = time.fromisoformat(f"{hours:0>2}:{rest}").replace(tzinfo=zone)
    return _time_of_day_ns(clock, local_name, extent, date.fromisoformat(parts["day"]) if parts["day"] else None)


def _number_ns(number: Decimal, extent: Extent) -> int:
    """Dashboards give epoch milliseconds, and our JSON nanoseconds. Their size tells them from seconds."""
    if number < _LEAST_EPOCH_S:
        return extent.start_ns + round(number * 10**9)
    unit_ns = next((10**power for power in (9, 6, 3) if number * 10**power <= _MOST_NS), 1)
    return round(number * unit_ns)


def _zone(name: str | None) -> tuple[tzinfo | None, str | None]:
    """The zone; or else an abbreviation, which can only be checked against the local zone's."""
    if name is None:
        return None, None
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC, None
    if name[0] in "+-":
        return time.fromisoformat(f"00:00{name}").tzinfo, None
    if "/" not in name:
        return None, name.upper()
    try:
        return ZoneInfo(name), None
    except KeyError:
        raise TracekitError(f"there is no time zone {name!r}") from None


def _time_of_day_ns(clock: time, local_name: str | None, extent: Extent, day: date | None = None) -> int:
    """The one within the trace, or else the nearest to it."""
    first, last = ((_EPOCH + timedelta(seconds=ns // 10**9)).date() for ns in extent)
    days = [day] if day else [first + timedelta(number) for number in range(-2, (last - first).days + 3)]
    # When the clocks go back, an hour comes twice in one day.
    moments = (datetime.combine(one, clock.replace(fold=fold)) for one in days for fold in (0, 1))
    found = {
        _epoch_ns(one) for one in moments if not local_name or one.astimezone().strftime("%Z").upper() == local_name
    }
    if not found:
        raise TracekitError(
            f"{local_name} is not this machine's time zone: use a 24-hour clock with UTC, an offset such as -07:00, "
            "or a name such as America/Los_Angeles"
        )
    # Printed times are cut to the second, so the trace's first may be just before it.
    inside = sorted(at_ns for at_ns in found if extent.start_ns - 10**9 < at_ns <= extent.end_ns)
    if len(inside) > 1:
        raise TracekitError(
            f"the trace runs from {clock_range(*extent, with_date=True)}, so it holds {clock:%H:%M:%S} more than once: "
            f"write {clock_time(inside[0])!r} or {clock_time(inside[-1])!r}"
        )
    return min(found, key=lambda at_ns: max(extent.start_ns - at_ns, at_ns - extent.end_ns))


def _epoch_ns(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
