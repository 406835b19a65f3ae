"""A log's lines, less what kubectl, Docker, a container runtime or journald put around them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# journald writes a message that has colours in it as a list of bytes.
_AS_BYTES = re.compile(r'"MESSAGE" ?: ?\[')
_ISO = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)"
_UNIT = r" (?P<host>\S+) (?P<unit>[^\s\[:]+)(?:\[\d+\])?: "
_WRAPPERS = [
    re.compile(pattern)
    for pattern in (
        r"\[pod/(?P<host>[^/\]]+)/(?P<unit>[^\]]+)\] ",  # kubectl logs --prefix
        r"(?P<host>[\w.-]+) +\| ",  # docker compose logs
        rf"(?P<iso>{_ISO}) (?:stdout|stderr) [FP] ",  # The files of containerd and CRI-O.
        rf"(?P<iso>{_ISO}) (?P<host>\S+) (?P<unit>[^\s\[:]+)\[\d+\]: ",  # journalctl -o short-iso
        rf"(?P<iso>{_ISO}) ",  # --timestamps
        r"(?P<day>[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d)(?:\.\d+)?" + _UNIT,  # journalctl
    )
]
# The engine's own, near the start of its line.
_OWN_TIME = re.compile(
    r".{0,80}?(?:(?P<iso>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?P<zone>Z|[-+]\d\d:?\d\d)?)"
    r"|(?P<day>\b\d\d-\d\d \d\d:\d\d:\d\d)|\[(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d))"
)
_DAY_S = 86_400


class LogLine(NamedTuple):
    text: str
    at_s: float | None
    """Since the epoch; or if the line has no date, since the midnight before the log began."""
    has_zone: bool
    writer: str | None
    """The pod or host, and the container or unit after a slash, if the wrapper names them."""


def log_lines(lines: Iterable[str], written: datetime) -> Iterator[LogLine]:
    """`written` is when the file last was, which gives the year to dates that have none."""
    last_s = 0.0
    at_s: float | None
    for raw in lines:
        line = _from_json(raw) or _unwrapped(_COLOURS.sub("", raw).rstrip(), written)
        if line.at_s is None and (own := _OWN_TIME.match(line.text)):
            if own["h"]:
                of_day_s = 3600 * int(own["h"]) + 60 * int(own["m"]) + int(own["s"])
                at_s = last_s = of_day_s + _DAY_S * max(round((last_s - of_day_s) / _DAY_S), 0)
            else:
                at_s = _iso_s(own["iso"]) if own["iso"] else _without_a_year(own["day"], "%m-%d %H:%M:%S", written)
            line = line._replace(at_s=at_s, has_zone=bool(own["zone"]))
        yield line


def has_sign(sign: re.Pattern[str], line: str) -> bool:
    """Quicker than unwrapping it."""
    return bool(sign.search(unpacked.text if _AS_BYTES.search(line) and (unpacked := _from_json(line)) else line))


def _without_a_year(text: str, layout: str, written: datetime) -> float | None:
    """The latest such time before the log was written, in the local zone."""
    for year in range(written.year + 1, written.year - 8, -1):
        with suppress(ValueError):
            if (moment := datetime.strptime(f"{year} {text}", f"%Y {layout}")) <= written + timedelta(days=1):
                return moment.timestamp()
    return None


def _iso_s(text: str) -> float | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    return None


def _unwrapped(text: str, written: datetime) -> LogLine:
    parts: dict[str, str] = {}
    for wrapper in _WRAPPERS:
        if found := wrapper.match(text):
            parts, text = found.groupdict() | parts, text[found.end() :]
    at_s = _iso_s(parts["iso"]) if "iso" in parts else None
    if "day" in parts:
        at_s = _without_a_year(parts["day"], "%b %d %H:%M:%S", written)
    return LogLine(text, at_s, "iso" in parts, _writer(parts.get("host"), parts.get("unit")))


def _from_json(line: str) -> LogLine | None:
    """Docker's own files, and journalctl -o json."""
    if not line.startswith("{"):
        return None
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        record = json.loads(line)
        if "MESSAGE" not in record:
            return LogLine(_COLOURS.sub("", record["log"]).rstrip(), _iso_s(record["time"]), True, None)
        text = bytes(message).decode(errors="replace") if isinstance(message := record["MESSAGE"], list) else message
        writer = _writer(record.get("_HOSTNAME"), record.get("SYSLOG_IDENTIFIER"))
        return LogLine(_COLOURS.sub("", text).rstrip(), int(record["__REALTIME_TIMESTAMP"]) / 1e6, True, writer)
    return None


def _writer(host: str | None, unit: str | None) -> str | None:
    return f"{host}/{unit}" if host and unit else host
