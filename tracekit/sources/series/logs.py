"""Some log files as series: one for each server, or for each engine of a server that has several."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import groupby
from math import isnan

import numpy as np

from tracekit.formats.log_lines import LogLine, has_sign, log_lines
from tracekit.formats.sniffing import SniffedFile
from tracekit.formats.text_lines import text_lines
from tracekit.model.series import SETTINGS, Buckets, Count, Gauge, Series, Spread
from tracekit.model.step_cost import Floats
from tracekit.sources.series import LOG_SIGN, SERIES_SOURCES, series_source
from tracekit.sources.series.source import Reading, SeriesSource, Values

# Readings closer together than this make one interval.
_LEAST_INTERVAL_S = 4
_LEAST_EPOCH_S = 10**9
# A longer silence, in usual intervals, is idleness.
_LONGEST_INTERVALS = 3


@dataclass
class _Log:
    written: datetime
    files: list[list[LogLine]] = field(default_factory=list)


def series_in_logs(files: Iterable[SniffedFile], problems: list[str]) -> Iterator[Series]:
    """A server is named by the wrapper of its lines, or else by its file. Rotated files are one log."""
    logs: dict[tuple[str, str], _Log] = {}
    files = sorted(files, key=lambda file: file.path.stat().st_mtime)
    are_in_folders = len({file.path.parent for file in files}) > 1
    for file in files:
        written = datetime.fromtimestamp(file.path.stat().st_mtime)  # Logs mostly name no zone.
        stem = f"{file.path.parent.name}/" * are_in_folders + file.path.name.partition(".log")[0].removesuffix(".gz")
        found = defaultdict[tuple[str, str], list[LogLine]](list)
        for line in log_lines(filter(partial(has_sign, LOG_SIGN), text_lines(file, problems)), written):
            if source := next((one for one in SERIES_SOURCES if one.log and one.log.sign.search(line.text)), None):
                found[line.writer or stem, source.engine.name].append(line)
        for key, lines in found.items():
            logs.setdefault(key, _Log(written)).files.append(lines)
            logs[key].written = written
    for (name, engine), log in logs.items():
        yield from _of_server(name, series_source(engine), log)


def _of_server(name: str, source: SeriesSource, log: _Log) -> Iterator[Series]:
    assert source.log
    lines = [line for own in log.files for line in own]
    parts, settings = defaultdict[str, list[Reading]](list), Values()
    for reading in source.log.read(lines, log.written):
        if set(reading.values) <= set(SETTINGS):
            settings = settings | reading.values
        elif reading.at_s is not None:
            reading.values |= settings
            parts[reading.part].append(reading)
    for part, readings in parts.items():
        if any(Gauge.RUNNING in reading.values for reading in readings):
            own_name = f"{name}/{part}" if part and len(parts) > 1 else name
            yield _series(own_name, source, readings, has_zone=any(line.has_zone for line in lines))


def _series(name: str, source: SeriesSource, readings: list[Reading], *, has_zone: bool) -> Series:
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
        has_zone=has_zone,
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
