"""Finds the pages and logs among what a user names, and reads them."""

import logging
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit.formats.log_lines import has_sign
from tracekit.formats.sniffing import SniffedFile, sniff
from tracekit.formats.sources import named_files
from tracekit.formats.text_lines import text_lines
from tracekit.model.series import SETTINGS, Origin, Series
from tracekit.sources.series import LOG_SIGN, PAGE_SIGN, SERIES_SOURCES
from tracekit.sources.series.logs import series_in_logs
from tracekit.sources.series.pages import series_of
from tracekit.sources.series.targets import pages_by_target
from tracekit.store.files import is_duckdb
from tracekit.store.progress import working

# Of a file in a folder that is not named as a log. Start-up alone takes some hundreds.
_LINES_SEARCHED = 5000
_FOLDERS_BESIDE_SPANS = ("metrics", "logs")
_ENGINES = ", ".join(source.engine.title for source in SERIES_SOURCES[:-1]) + f" or {SERIES_SOURCES[-1].engine.title}"

_logger = logging.getLogger(__name__)


@dataclass
class Found:
    """What a trace holds besides spans."""

    has_spans: bool
    series: list[Series] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    other_files: list[SniffedFile] = field(default_factory=list)
    """Those that it names, less the pages and logs."""


def read_series(trace: Path) -> Found:
    """Folders within a folder are searched too, since each server's pages need one."""
    if is_duckdb(trace):
        return Found(has_spans=True)
    files = list(named := named_files(trace))
    is_alone = len(files) == 1 and not trace.is_dir()
    found = Found(has_spans=any(file.holds_spans for file in files))
    if is_alone and found.has_spans and metrics_beside(trace).is_file():
        files.append(sniff(metrics_beside(trace)))
    for folder in sorted(trace.iterdir()) if trace.is_dir() else ():
        if folder.is_dir() and (folder.name in _FOLDERS_BESIDE_SPANS or not found.has_spans) and folder.name[0] != ".":
            files += [sniff(path) for path in sorted(folder.iterdir()) if path.is_file() and path.name[0] != "."]
    kinds = {file: _kind(file, is_whole=is_alone) for file in files if not file.holds_spans}
    found.other_files = [file for file in named if not kinds.get(file)]
    with working("Reading the metrics"):
        targets = pages_by_target([file for file, kind in kinds.items() if kind == "metrics"], found.problems)
    scraped = [one for target, pages in targets.items() for one in series_of(target, pages, found.problems)]
    with working("Reading the logs"):
        logged = list(series_in_logs([file for file, kind in kinds.items() if kind == "log"], found.problems))
    found.series = [_with_settings(one, logged) for one in scraped] or logged
    if any(kinds.values()) and not found.series and not found.has_spans:
        why = (
            "They are logged only while requests run, vLLM's --disable-log-stats turns them off, and llama.cpp's "
            "from before late 2024 have another form"
        )
        raise TracekitError(
            f"{trace} has lines of an engine, but no statistics that can be read. {' '.join(found.problems) or why}"
        )
    if scraped and logged:
        _logger.warning(
            "there are metrics, so only settings are taken from the log of %s",
            ", ".join(one.name for one in logged[:5]),
        )
    if is_alone and not (found.has_spans or found.series):
        _refuse_other_text(files[0])
    return found


def metrics_beside(spans: Path) -> Path:
    """Where `load --scrape` keeps the server's. They are read whenever that file of spans is."""
    return spans.with_name(f"{spans.name}.prom")


def refuse_series(trace: Path) -> None:
    """For a command that stores spans."""
    if (found := read_series(trace)).series and not found.has_spans:
        raise TracekitError(f"{trace} holds metrics or a log, and only spans can be stored. Diagnose it as it is")


def _refuse_other_text(file: SniffedFile) -> None:
    """The reader of spans would only call these bad JSON."""
    start = "".join(islice(text_lines(file, []), 50))
    if "# TYPE " in start:
        raise TracekitError(f"{file.path} is a /metrics page, but has no metric of {_ENGINES}")
    if ".log" in file.path.name and start.strip():
        raise TracekitError(f"{file.path} holds no spans, and no line of statistics from {_ENGINES}")


def _kind(file: SniffedFile, *, is_whole: bool) -> Origin | None:
    for line in islice(text_lines(file, []), None if is_whole or ".log" in file.path.name else _LINES_SEARCHED):
        if PAGE_SIGN.match(line):
            return "metrics"
        if has_sign(LOG_SIGN, line):
            return "log"
    return None


def _with_settings(scraped: Series, logged: list[Series]) -> Series:
    """Pages say more than a log of the same server, except for its settings."""
    logs = [one for one in logged if one.engine == scraped.engine]
    logs = [one for one in logs if one.name == scraped.name] or logs
    lent = dict(scraped.values)
    for setting in SETTINGS:
        values = np.unique([value for one in logs for value in one[setting]])
        if len(values) == 1 and not scraped.has(setting):
            lent[setting] = np.full(len(scraped), values[0])
    return replace(scraped, values=lent)
