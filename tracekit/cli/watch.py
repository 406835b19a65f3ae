"""`tracekit watch`."""

import ipaddress
import json
import math
import os
import re
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracekit.analysis.moments import Extent, moment_ns
from tracekit.analysis.selecting import INSTANCE, parse_labels
from tracekit.cli import options
from tracekit.cli.engine_options import option
from tracekit.cli.incidents import diagnose_flags
from tracekit.cli.selection import Instance, Selection, Where
from tracekit.cli.terminal import warn
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.lake.place import is_url, without_secrets
from tracekit.present.clock import clock_time
from tracekit.present.numbers import count
from tracekit.store.progress import PROGRESS_VARIABLE
from tracekit.transport import listening

if TYPE_CHECKING:
    from tracekit.transport.watch.tracker import Change
    from tracekit.transport.watch.watcher import Brief, Watcher

_POLL_S, _REMOTE_POLL_S = 2, 10
_WEBHOOK_PATIENCE_S, _PROGRESS_S = 10, 15
_PLAIN_NAME = re.compile(r"\w[\w./:+-]{0,199}", re.ASCII)


def watch(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="A span file, a folder or pattern of them, or a lake.")],
    since: Annotated[
        str | None,
        option(options.SELECTION, "On a first start, skip what is older: 15m, 14:02, ISO 8601.", metavar="TIME"),
    ] = None,
    where: Where = None,
    instance: Instance = None,
    run: options.Run = None,
    all_runs: options.AllRuns = False,
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    once: Annotated[bool, typer.Option("--once", help="Judge what is there, and exit.")] = False,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", envvar="TRACEKIT_WEBHOOK", help="Post each line there too.")
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where to remember what was read and told.")
    ] = None,
    max_lag_s: Annotated[
        float, typer.Option(min=1, max=300, help="How long the fleet waits for a replica whose spans are late.")
    ] = 15,
    metrics_port: Annotated[
        int | None, option("Server", "Serve Prometheus metrics. 0 takes any free port.", min=0, max=65535)
    ] = None,
    host: options.Host = listening.LOOPBACK,
) -> None:
    """Follow a growing trace, and print a JSON line as each incident opens and closes."""
    from tracekit.transport.watch import metrics as monitoring  # These are slow to import.
    from tracekit.transport.watch.watcher import Hooks, watching
    from tracekit.transport.watch.webhook import Webhook, checked_url

    selection = Selection(since=since, where=where, instance=instance, run=run, all_runs=all_runs)
    brief = _brief(trace, selection, Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms), max_lag_s, state)
    url, metrics, num_told = webhook and checked_url(webhook), monitoring.Metrics(), 0

    def tell(event: dict[str, Any]) -> None:
        nonlocal num_told
        print(json.dumps(event), flush=True)
        num_told += 1
        metrics.count(event)
        if metrics.webhook:
            metrics.webhook.add(event)

    def on_progress(watcher: "Watcher") -> None:
        metrics.take(watcher)
        progress.report(watcher)

    with ExitStack() as stack:
        progress = stack.enter_context(_own_progress())
        stop = stack.enter_context(_stopped_by_signals())
        describe = partial(_describe, brief=brief, selection=selection)
        hooks = Hooks(describe=describe, tell=tell, should_stop=stop.is_set, on_progress=on_progress)
        watcher = stack.enter_context(watching(brief, hooks))
        served = ""
        if metrics_port is not None:
            bound = stack.enter_context(monitoring.serving(metrics, host, metrics_port))
            served = f", with metrics at http://{listening.address(*bound)}/metrics"
            if not ipaddress.ip_address(bound[0]).is_loopback:
                warn("warning: anyone who can reach this address can read the replicas' names and incidents")
        if url:
            metrics.webhook = stack.enter_context(Webhook(url, watcher.folder / "webhook"))
        warn(f"Watching {without_secrets(trace)}{served}. {_resumption(watcher)}")
        if once:
            _judge_once(watcher, stop)
        else:
            _follow(watcher, stop, progress, _REMOTE_POLL_S if is_url(trace) else _POLL_S)
        still_open = count(sum(one.status == "open" for one in watcher.state.incidents), "incident")
        warn(f"Read {count(watcher.num_spans, 'span')}, and printed {count(num_told, 'event')}. Open: {still_open}.")
        if once and not num_told and any(one.status == "suspected" for one in watcher.state.incidents):
            warn("Some trouble was too short or too mild for an alert: tracekit incidents lists it.")
        if (hook := metrics.webhook) and not hook.flush(1 if stop.is_set() else _WEBHOOK_PATIENCE_S):
            left = f"{hook.name} has not taken {count(len(hook.waiting()), 'event')}; the next run will post them"
            if not stop.is_set():
                raise TracekitError(left)
            warn(f"warning: {left}")


def _brief(trace: str, selection: Selection, targets: Targets, max_lag_s: float, state: Path | None) -> "Brief":
    from tracekit.transport.watch.roster import Wanted
    from tracekit.transport.watch.watcher import Brief

    if selection.run and selection.all_runs:
        raise TracekitError("give either run names or all runs, not both")
    if selection.since:
        moment_ns(selection.since, Extent(0, 0))  # Its mistakes would otherwise show only once there are spans.
    labels = parse_labels(selection.where or [])
    places = (*(selection.instance or ()), *labels.pop(INSTANCE, ()))
    wanted = Wanted(tuple(selection.run or ()), selection.all_runs, places, labels)
    return Brief(
        trace=trace, wanted=wanted, targets=targets, since=selection.since, max_lag_s=max_lag_s, state_folder=state
    )


def _judge_once(watcher: "Watcher", stop: threading.Event) -> None:
    watcher.catch_up(is_final=True)
    if not stop.is_set() and (error := watcher.unmet_selection()):
        raise error
    if failures := watcher.judge.effort.failures:
        raise TracekitError(f"{failures:,} of the diagnoses failed, so incidents may have been missed")


def _follow(watcher: "Watcher", stop: threading.Event, progress: "_Progress", poll_s: float) -> None:
    from tracekit.transport.watch.feeds import Unreachable

    while not stop.is_set():
        progress.restart()
        try:
            watcher.catch_up()
        except Unreachable as error:
            watcher.complaints(f"{error}; it is tried again")
        else:
            if not stop.is_set() and (why := watcher.unmet_selection()):
                watcher.complaints(f"so far, {why}")
        stop.wait(poll_s)


def _describe(change: "Change", brief: "Brief", selection: Selection) -> dict[str, Any]:
    from tracekit.transport.watch.events import event_of

    incident = change.incident
    names = list(incident.instance_names.values())
    found = vars(incident) | {"instances": names, "instance_names": names}
    # A name comes from a trace, and this is pasted into a shell.
    is_nameless = not all(map(_PLAIN_NAME.fullmatch, names))
    flags = diagnose_flags(found, is_nameless, selection, brief.targets)
    place = without_secrets(brief.trace) if is_url(brief.trace) else str(Path(brief.trace).absolute())
    return event_of(change, shlex.join(["tracekit", "diagnose", place, *flags]))


def _resumption(watcher: "Watcher") -> str:
    if judged_ns := watcher.state.judged_ns:
        return f"Going on from {clock_time(judged_ns)}; to start again, remove {watcher.folder}"
    return f"The state is in {watcher.folder}"


class _Progress:
    """Speaks only while there is a backlog."""

    def __init__(self, is_wanted: bool) -> None:
        self._every_s = _PROGRESS_S if is_wanted else math.inf
        self.restart()

    def restart(self) -> None:
        self._said_s = time.monotonic()

    def report(self, watcher: "Watcher") -> None:
        if time.monotonic() - self._said_s > self._every_s:
            judged = f", and judged up to {clock_time(watcher.state.judged_ns)}" * bool(watcher.state.judged_ns)
            warn(f"Catching up: read {count(watcher.num_spans, 'span')}{judged}")
            self.restart()


@contextmanager
def _own_progress() -> Iterator[_Progress]:
    """In place of that of each diagnosis, which would fill a log."""
    before, os.environ[PROGRESS_VARIABLE] = os.environ.get(PROGRESS_VARIABLE, ""), "0"
    try:
        yield _Progress(is_wanted=before != "0")
    finally:
        os.environ[PROGRESS_VARIABLE] = before


@contextmanager
def _stopped_by_signals() -> Iterator[threading.Event]:
    """The work in hand is finished first. A second signal does not wait for that, and loses nothing either."""
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # The interrupted code may be holding the event's lock.

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
