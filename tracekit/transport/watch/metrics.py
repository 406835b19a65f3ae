"""The watcher's findings and its own health, as Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tracekit.diagnosis.causes import CAUSES
from tracekit.errors import TracekitError
from tracekit.transport.listening import address
from tracekit.transport.watch.judge import SILENT_TICKS
from tracekit.transport.watch.state import TICK_NS, Event, Replica
from tracekit.transport.watch.watcher import Watcher
from tracekit.transport.watch.webhook import Webhook

MOST_REPLICAS = 200

_Labels = TypeVar("_Labels", bound=tuple[str, ...])

_PREFIX = "tracekit_watch_"
_LONGEST_NAME = 100
_VITALS = {
    "step_seconds": ("step_ns", 1e-9, "Its median step"),
    "waiting_requests": ("waiting", 1, "The mean length of its queue"),
    "wait_seconds": ("wait_ns", 1e-9, "Its median time in the queue, or else to the first token"),
    "requests_per_second": ("requests", 1e9 / TICK_NS, "The requests that it ended"),
}


class Metrics(Collector):
    """A scrape comes on another thread, so it gets what was last taken between two pieces of work."""

    def __init__(self) -> None:
        self.webhook: Webhook | None = None
        self._opened = Counter[str]()
        self._taken: list[Metric] = []

    def count(self, event: Event) -> None:
        self._opened[event["cause"]] += event["event"] == "opened"

    def take(self, watcher: Watcher) -> None:
        self._taken = [*self._of_incidents(watcher), *_of_replicas(watcher), *_of_the_watcher(watcher)]

    def collect(self) -> Iterable[Metric]:
        yield from self._taken
        if webhook := self.webhook:
            yield _gauge("webhook_waiting_events", "Events not yet taken by the webhook", len(webhook.waiting()))
            yield _counter("webhook_failures", "Posts that will be tried again", webhook.num_failures)
            yield _counter("webhook_dropped_events", "Events that will never be posted", webhook.num_dropped)

    def _of_incidents(self, watcher: Watcher) -> Iterator[Metric]:
        replicas = watcher.state.replicas
        incidents = [one for one in watcher.state.incidents if one.status == "open"]
        # By the cause that it was announced with, or a refined one would be a second alert in Prometheus too.
        num_open = Counter(one.first_cause for one in incidents)
        opened = CounterMetricFamily(f"{_PREFIX}incidents", "Incidents that have opened", labels=["cause"])
        for cause in CAUSES:
            opened.add_metric([cause.name], self._opened[cause.name])
        yield opened
        yield _gauges("open_incidents", "Incidents now open", ["cause"], {(c.name,): num_open[c.name] for c in CAUSES})
        places = [
            (_name(replicas[key]), one.first_cause) for one in incidents for key in one.replicas if key in replicas
        ]
        yield _gauges("replica_incident", "1 in an open incident", ["replica", "cause"], dict.fromkeys(places, 1))


@contextmanager
def serving(metrics: Metrics, host: str, port: int) -> Iterator[tuple[str, int]]:
    """Gives the address that it listens on."""
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise TracekitError(f"cannot listen on {address(host, port)}: {getattr(error, 'strerror', error)}") from error
    try:
        yield str(server.server_address[0]), server.server_port
    finally:
        server.shutdown()
        server.server_close()


def _of_replicas(watcher: Watcher) -> Iterator[Metric]:
    troubled = {key for one in watcher.state.incidents if one.status == "open" for key in one.replicas}
    selected = {key: one for key, one in watcher.state.replicas.items() if key in watcher.watermarks.newest_ns}
    selected = {key: one for key, one in selected.items() if watcher.roster.is_selected(one)}
    silent = {key for key, one in selected.items() if one.quiet_ticks >= SILENT_TICKS}
    states = {("live",): len(selected) - len(silent), ("silent",): len(silent)}
    yield _gauges("replicas", "Replicas that are watched", ["state"], states)
    shown = sorted(selected, key=lambda key: (key not in troubled, key in silent, key))[:MOST_REPLICAS]
    names = Counter(selected[key].name for key in shown)
    labels = {key: (_name(selected[key], is_shared=names[selected[key].name] > 1),) for key in shown}
    ends_s = {labels[key]: watcher.watermarks.newest_ns[key] / 1e9 for key in shown}
    yield _gauges("replica_last_span_timestamp_seconds", "When its latest span ended", ["replica"], ends_s)
    latest = {labels[key]: selected[key].vitals[-1] for key in shown if selected[key].vitals and key not in silent}
    for name, (vital, scale, text) in _VITALS.items():
        values = {label: scale * vitals[vital] for label, vitals in latest.items() if vital in vitals}
        yield _gauges(f"replica_{name}", f"{text}, in its last five seconds of spans", ["replica"], values)


def _of_the_watcher(watcher: Watcher) -> Iterator[Metric]:
    effort = watcher.judge.effort
    yield _gauge("heartbeat_timestamp_seconds", "When the watcher last finished a piece of work", time.time())
    if newest_ns := max(watcher.watermarks.newest_ns.values(), default=0):
        yield _gauge("last_span_timestamp_seconds", "When the latest span that was read ended", newest_ns / 1e9)
    if judged_ns := min(watcher.state.judged_ns, newest_ns):
        yield _gauge("judged_timestamp_seconds", "The trace time up to which it has judged", judged_ns / 1e9)
    yield _counter("spans", "Spans read, some of them twice", watcher.num_spans)
    yield _counter("warnings", "Warnings, such as of damaged files", watcher.complaints.number)
    yield _counter("diagnoses", "Full diagnoses", effort.diagnoses)
    yield _counter("failed_diagnoses", "Diagnoses that ended in an error", effort.failures)
    yield _counter("diagnosis_seconds", "Time spent on diagnoses", effort.seconds)


def _name(replica: Replica, *, is_shared: bool = False) -> str:
    return (f"{replica.name}/{replica.id}" if is_shared else replica.name)[:_LONGEST_NAME]


def _gauge(name: str, text: str, number: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, text, number)


def _counter(name: str, text: str, number: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, text, number)


def _gauges(name: str, text: str, labels: list[str], values: Mapping[_Labels, float]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, text, labels=labels)
    for label_values, number in list(values.items())[:MOST_REPLICAS]:
        family.add_metric(label_values, number)
    return family
