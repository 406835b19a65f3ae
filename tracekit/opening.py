"""`tracekit.open` and `tracekit.ingest`: from what a user names, to the right kind of recording."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from itertools import filterfalse
from pathlib import Path

from tracekit.analysis.recording import Recording, WholeRecording
from tracekit.analysis.series import SeriesRecording
from tracekit.errors import TracekitError
from tracekit.formats.sources import STANDARD_INPUT, span_files
from tracekit.lake.filling import fill, load_lake
from tracekit.lake.place import Lake, is_lake, without_secrets
from tracekit.lake.recording import LakeRecording
from tracekit.lake.tasks import runner_for
from tracekit.ledger.scope import Scope
from tracekit.sources.runs import RunChoice
from tracekit.sources.series.reading import read_series, refuse_series
from tracekit.store.files import PathLike, add_to_store
from tracekit.trace import Trace
from tracekit.transport.live_metrics import is_server, read_server

_logger = logging.getLogger(__name__)


def open(
    trace: PathLike, *, run: str | Sequence[str] | None = None, all_runs: bool = False, cluster: str | None = None
) -> Trace:
    """Open a span file, a folder of them, a store or a lake; or an engine's log, its /metrics pages, or its URL.

    If it holds several runs, `run` names one, or a list to read as one service; or `all_runs` takes them all.
    Runs that nobody named, from servers of one model, are read together without either.
    `cluster` is the address of a Dask scheduler, whose workers then read and analyse a lake.
    """
    names = () if run is None else (run,) if isinstance(run, str) else tuple(run)
    if names and all_runs:
        raise TracekitError("give either run names or all runs, not both")
    choice = RunChoice(names, takes_all=all_runs, takes_fleet=not names)
    return Trace(_recording_of(os.fspath(trace), choice, cluster), Scope(), is_root=True)


def _recording_of(place: str, choice: RunChoice, cluster: str | None) -> Recording:
    if is_server(place):
        return SeriesRecording(without_secrets(place), read_server(place), partial(read_server, place), choice)
    if is_lake(place):
        return LakeRecording(Lake.open(place), choice, runner_for(cluster))
    if cluster is not None:
        _logger.warning("%s is read on this machine: a cluster reads only lakes, which `ingest --lake` makes", place)
    if (found := read_series(path := Path(place))).series and not found.has_spans:
        return SeriesRecording(
            place, found, partial(read_series, path if path == STANDARD_INPUT else path.absolute()), choice
        )
    return WholeRecording(path, choice, found)


def ingest(
    *traces: PathLike, db: PathLike | None = None, lake: PathLike | None = None, cluster: str | None = None
) -> int:
    """Add span files, folders, stores or lakes to the store `db` or to `lake`, creating it if need be.

    Spans already there are skipped, and so are damaged records, with a warning. After an error a store is as it was,
    and a lake may have some of the spans. Returns the number of distinct spans now in it.
    """
    if not traces:
        raise TracekitError("nothing to ingest: name at least one trace")
    if (db is None) == (lake is None):
        raise TracekitError(
            "give either --db, for a store in one file, or --lake, for a folder or URL of Parquet files"
        )
    if db is not None and cluster is not None:
        raise TracekitError("a store has one writer, so --cluster needs --lake")
    places = [os.fspath(trace) for trace in traces]
    for place in filterfalse(is_lake, places):
        refuse_series(Path(place))
    files = [file for place in places if not is_lake(place) for file in span_files(Path(place))]
    lakes = [Lake.open(place) for place in places if is_lake(place)]
    if lake is not None:
        runner = runner_for(cluster)
        return fill(Lake.open_or_create(os.fspath(lake)), files, lakes, runner)
    assert db is not None
    return add_to_store(Path(db), files, [partial(load_lake, lake=one) for one in lakes])
