"""Some log files as series: one for each server, or for each engine of a server that has several."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import groupby
from math import inf, isnan

import numpy as np

from tracekit.formats.log_lines import LogLine, has_sign, log_lines
from tracekit.formats.sniffing import SniffedFile
from tracekit.formats.sources import folder_names
from tracekit.formats.text_lines import text_lines
from tracekit.model.series import SETTINGS, Buckets, Count, Gauge, Series, Spread
from tracekit.model.step_cost import Floats
from tracekit.sources.series import LOG_SIGN, SERIES_SOURCES, series_source
from tracekit.sources.series.source import Reading, SeriesSource, Values

# Readings closer together than this make one interval.
_LEAST_INTERVAL_S = 4
_LEAST_EPOCH_S, _OUT_OF_ORDER_S = 10**9, 5
# A longer silence, in usual intervals, is idleness.
_LONGEST_INTERVALS = 3


Lines = list[LogLine]


def series_in_logs(files: Iterable[SniffedFile], problems: list[str]) -> Iterator[Series]:
    """A server is named by the wrapper of its lines, or else by its file. Rotated files are one log."""
    logs = defaultdict[tuple[str, str], list[Lines]](list)
    files = sorted(files, key=lambda file: file.path.stat().st_mtime)
    folders = folder_names(file.path for file in files)
    for file in files:
        written = datetime.fromtimestamp(file.path.stat().st_mtime)  # Logs mostly name no zone.
        stem = f"{folders[file.path]}:" * (len(set(folders.values())) > 1) + file.path.name.partition(".log")[0]
        last_s: dict[tuple[str, str], float] = {}
        for line in log_lines(filter(partial(has_sign, LOG_SIGN), text_lines(file, problems)), written):
            if source := next((one for one in SERIES_SOURCES if one.log and one.log.sign.search(line.text)), None):
                key = line.writer or stem.removesuffix(".gz"), source.engine.name
                if key not in last_s or (line.at_s or inf) < last_s[key] - _OUT_OF_ORDER_S:
                    logs[key].append([])
                logs[key][-1].append(line)
                last_s[key] = line.at_s or last_s.get(key, 0)
    places = Counter(name.partition("/")[0] for name, _ in logs)
    for (writer, engine), stretches in logs.items():
        name, source = place if places[place := writer.partition("/")[0]] == 1 else writer, series_source(engine)
        servers = _by_server(source, stretches)
        for number, lines in enumerate(servers, 1):
            yield from _of_server(f"{name}#{number}" if len(servers) > 1 else name, source, lines, problems)


def _by_server(source: SeriesSource, stretches: list[Lines]) -> list[Lines]:
    """Stretches that cover the same time were saved twice; or, as from `kubectl logs -l`, are several pods'."""
    if len(stretches) == 1 or not all(any(line.at_s for line in lines) for lines in stretches):
        return [[line for lines in stretches for line in lines]]
    assert source.log
    servers: list[Lines] = [[]]
    ends_s, seen = [-inf], set[LogLine]()
    for lines in sorted(stretches, key=lambda lines: next(line.at_s or 0 for line in lines if line.at_s)):
        fresh = [line for line in lines if line not in seen or line.at_s is None]
        seen.update(lines)
        times_s = [one.at_s for one in source.log.read(fresh) if Gauge.RUNNING in one.values and one.at_s] or [inf]
        number = next((n for n, end_s in enumerate(ends_s) if end_s <= times_s[0] + _OUT_OF_ORDER_S), len(servers))
        if number == len(servers):
            servers, ends_s = [*servers, []], [*ends_s, -inf]
        servers[number] += fresh
        ends_s[number] = times_s[-1] if times_s[-1] < inf else ends_s[number]
    return servers


def _of_server(name: str, source: SeriesSource, lines: Lines, problems: list[str]) -> Iterator[Series]:
    assert source.log
    parts, settings, num_untimed = defaultdict[str, list[Reading]](list), Values(), 0
    for reading in source.log.read(lines):
        if set(reading.values) <= set(SETTINGS):
            settings = settings | reading.values
        elif reading.at_s is None:
            num_untimed += 1
        else:
            reading.values |= settings
            parts[reading.part].append(reading)
    if num_untimed:
        problems.append(f"In the log of {name}, {num_untimed:,} lines of statistics have no time that can be read.")
    for part, readings in parts.items():
        times_s = sorted(reading.at_s or 0 for reading in readings if Gauge.RUNNING in reading.values)
        if len(times_s) > 2 and np.median(np.diff(times_s)) < source.log.least_period_s:
            problems.append(f"The log of {name} seems to mix several servers. Save it with --prefix, or one to a file.")
        if times_s:
            series = _series(f"{name}/{part}" if part and len(parts) > 1 else name, source, readings)
            yield replace(series, has_zone=any(line.has_zone for line in lines), is_a_part=len(parts) > 1)


def _series(name: str, source: SeriesSource, readings: list[Reading]) -> Series:
    assert source.log
    intervals = _intervals(sorted(readings, key=lambda reading: reading.at_s or 0))
    end_s = np.array([own[-1].at_s for own in intervals])
    quantities = {quantity for reading in readings for quantity, value in reading.values.items() if not isnan(value)}
    return Series(
        instance=name,
        name=name,
        engine=source.engine.name,
        origin="log",
        length_s=_lengths_s(intervals, end_s),
        end_ns=(end_s * 1e6).round().astype(np.int64) * 1000 if end_s[0] > _LEAST_EPOCH_S else None,
        values={quantity: np.array([_value(quantity, own) for own in intervals]) for quantity in quantities},
        spreads={spread: _buckets(spread, intervals) for spread in Spread},
        estimated=source.log.estimated,
    )


def _intervals(readings: list[Reading]) -> list[list[Reading]]:
    """Each ends in a reading of the gauges."""
    intervals: list[list[Reading]] = [[]]
    for _, close in groupby(readings, key=lambda reading: (reading.at_s or 0) // _LEAST_INTERVAL_S):
        intervals[-1] += close
        if any(Gauge.RUNNING in reading.values for reading in intervals[-1]):
            intervals.append([])
    rest = intervals.pop()
    intervals[-1] += rest
    return intervals


def _lengths_s(intervals: list[list[Reading]], end_s: Floats) -> Floats:
    given_s = np.array([sum(reading.length_s or 0 for reading in own) for own in intervals], float)
    if given_s.all():
        return given_s
    since_last_s = np.diff(end_s, prepend=-np.inf)
    usual_s = float(np.median(since_last_s[1:])) if len(end_s) > 1 else _LEAST_INTERVAL_S
    return np.where(since_last_s > _LONGEST_INTERVALS * usual_s, usual_s, since_last_s)


def _value(quantity: Gauge | Count, readings: list[Reading]) -> float:
    given = [reading.values[quantity] for reading in readings if quantity in reading.values]
    if isinstance(quantity, Gauge):
        return given[-1] if given else np.nan
    return float(np.nansum(given))


def _buckets(spread: Spread, intervals: list[list[Reading]]) -> Buckets:
    seen = [(*one.observed[spread], at) for at, own in enumerate(intervals) for one in own if spread in one.observed]
    low, high, indices = np.array(seen).reshape(-1, 3).T
    return Buckets(low, high, np.ones(len(low)), indices.astype(np.intp))
