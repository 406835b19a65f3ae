"""Numbers as people read them."""

from collections.abc import Iterable


def duration(ns: float | None) -> str:
    """About three significant figures, in the unit that suits."""
    if ns is None:
        return "unknown"
    if ns == 0:
        return "0 ms"
    value, unit = (ns / 1e9, "s") if abs(ns) >= 999.5e6 else (ns / 1e6, "ms")
    if abs(value) < 0.01:
        return f"{ns / 1e3:.2g} µs"
    return f"{value:,.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f} {unit}"


def within(low_ms: float, high_ms: float | None) -> str:
    if high_ms is None:
        return f"over {duration(low_ms * 1e6)}"
    low, high = duration(low_ms * 1e6), duration(high_ms * 1e6)
    return high if low == high else f"{low} to {high}" if low_ms else f"under {high}"


def period(seconds: float, idle_s: float) -> str:
    """What a rate covers."""
    idle = f" (and {duration(idle_s * 1e9)} with no request open, left out)" if idle_s else ""
    return f"over {duration(seconds * 1e9)}{idle}"


def percent(share: float) -> str:
    """Never rounds to all or nothing."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def size(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:,.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:,.4g} TiB"


def series(items: Iterable[str]) -> str:
    """a, b and c."""
    *others, last = list(items) or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def amount(metric: str, number: float | None) -> str:
    """A figure of the metric with that name: milliseconds, or else tokens a second."""
    if number is None:
        return "unknown"
    return duration(number * 1e6) if metric.endswith("_ms") else f"{number:,.1f} tok/s"
