"""Times since the epoch as the clock on the wall shows them, in this machine's zone. `TZ` changes that."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_SHORT_NS = 10 * 10**9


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


def _local(at_ns: int) -> datetime:
    return (_EPOCH + timedelta(microseconds=at_ns // 1000)).astimezone()
