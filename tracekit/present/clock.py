"""Times since the epoch as the clock on the wall shows them, in this machine's zone. `TZ` changes that."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_SHORT_NS = 10 * 10**9
_TICK_STEPS_MS = [
    unit_ms * number
    for unit_ms, numbers in (
        (1, (1, 2, 5, 10, 20, 50, 100, 200, 500)),
        (1000, (1, 2, 5, 10, 15, 30)),
        (60_000, (1, 2, 5, 10, 15, 30)),
        (3_600_000, (1, 2, 6, 12, 24, 168, 8760)),
    )
    for number in numbers
]


def clock_time(at_ns: int) -> str:
    """To the millisecond, with the date."""
    moment = _local(at_ns)
    return f"{moment:%Y-%m-%d} {moment.time().isoformat('milliseconds')} {moment:%Z}"


def iso_time(at_ns: int) -> str:
    """To the second, rounded down, for a command line."""
    return _local(at_ns).isoformat(timespec="seconds")


def clock_range(start_ns: int, end_ns: int, *, with_date: bool = False) -> str:
    """To the second, or a tenth of one if it is short. It has dates if it crosses midnight."""
    start, end = _local(start_ns), _local(end_ns)
    length = len("14:02:10.5" if end_ns - start_ns < _SHORT_NS else "14:02:10")
    since, until = (moment.time().isoformat("milliseconds")[:length] for moment in (start, end))
    if start.date() != end.date() or start.tzname() != end.tzname():
        return f"{start:%Y-%m-%d} {since} {start:%Z} to {end:%Y-%m-%d} {until} {end:%Z}"
    return f"{start:%Y-%m-%d} " * with_date + f"{since} to {until} {end:%Z}"


def clock_ticks(start_ns: int, end_ns: int, most: int = 7) -> tuple[dict[int, str], str]:
    """Round times between the two, with their labels; and the zone."""
    step_ms = next((ms for ms in _TICK_STEPS_MS if (end_ns - start_ns) / 1e6 <= most * ms), _TICK_STEPS_MS[-1])
    offset_s, zone = zone_at(start_ns)
    step_ns, offset_ns = step_ms * 10**6, offset_s * 10**9
    first_ns = -(-(start_ns + offset_ns) // step_ns) * step_ns - offset_ns
    length = len("14:02" if step_ms >= 60_000 else "14:02:10" if step_ms >= 1000 else "14:02:10.500")
    has_days = end_ns - start_ns > 86_400 * 10**9
    moments = {at_ns: _local(at_ns) for at_ns in range(first_ns, end_ns + 1, step_ns)}
    labels = {
        ns: f"{at:%m-%d} " * has_days + at.time().isoformat("milliseconds")[:length] for ns, at in moments.items()
    }
    return labels, zone


def zone_at(at_ns: int) -> tuple[int, str]:
    """Its offset from UTC in seconds, and its name."""
    moment = _local(at_ns)
    return int((moment.utcoffset() or timedelta()).total_seconds()), f"{moment:%Z}"


def _local(at_ns: int) -> datetime:
    return (_EPOCH + timedelta(microseconds=at_ns // 1000)).astimezone()
