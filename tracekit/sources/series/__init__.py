"""One module per engine: how its /metrics and its log become the series of model/series.py."""

import re

from tracekit.sources.series import llamacpp, own, sglang, vllm
from tracekit.sources.series.source import SeriesSource

SERIES_SOURCES = (vllm.SOURCE, sglang.SOURCE, llamacpp.SOURCE, own.SOURCE)
PROCESS_START = "process_start_time_seconds"

METRIC_NAMES = frozenset(
    {PROCESS_START}
    | {name for one in SERIES_SOURCES for picks in one.metrics.values() for p in picks for name in (p.name, *p.plus)}
    | {f"{name}_bucket" for source in SERIES_SOURCES for names in source.histograms.values() for name in names}
)
"""All that are read."""
LOG_SIGN = re.compile("|".join(source.log.sign.pattern for source in SERIES_SOURCES if source.log))
PAGE_SIGN = re.compile(
    rf"^\s*(?:{'|'.join(one.prefix.replace('_', '[_:]', 1) for one in SERIES_SOURCES)})\w+[ {{]", re.MULTILINE
)


def series_source(engine: str) -> SeriesSource:
    return next(source for source in SERIES_SOURCES if source.engine.name == engine)
