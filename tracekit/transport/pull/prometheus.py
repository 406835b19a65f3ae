"""Prometheus's HTTP API, and that of its likes: the engines' samples as they were scraped, not resampled."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from instrumented_engine.telemetry.appending import packed_for
from tracekit.errors import TracekitError
from tracekit.formats.metric_pages import sample_key
from tracekit.formats.sniffing import sniff
from tracekit.formats.text_lines import text_lines
from tracekit.present.clock import clock_range
from tracekit.sources.series import METRIC_NAMES, PROCESS_START
from tracekit.store.progress import working
from tracekit.transport.export.files import replacing
from tracekit.transport.pull.backend import Backend, Pulled, Wanted
from tracekit.transport.pull.client import Client, Refusal

_QUERY = "/api/v1/query"
_FIRST_LINE = "# Pulled from Prometheus by tracekit.\n"
_PIECE_MS, _LEAST_PIECE_MS, _MOST_PIECES = 15 * 60_000, 30_000, 4 * 24 * 31
_TOO_MUCH = re.compile("too many samples|limit|timed out", re.IGNORECASE)
# Every Go program has the last. A restart shows in the counters anyway.
_NAMES = "|".join(name.replace("_", "[_:]", 1) for name in sorted(METRIC_NAMES - {PROCESS_START}))
_LABELS = {"k8s.pod.name": "pod", "k8s.namespace.name": "namespace", "service.instance.id": "instance"}


def _recognizes(client: Client) -> bool:
    return client.json_if_served(_QUERY, {"query": "1"}).get("status") == "success"


def _pull(client: Client, wanted: Wanted, out: Path) -> Pulled:
    if wanted.trace_id or not (window := wanted.window):
        raise TracekitError("Prometheus holds no traces: give --since in place of --trace-id")
    since_ms, until_ms = window.since_ns // 10**6, window.until_ns // 10**6
    if until_ms - since_ms > _MOST_PIECES * _PIECE_MS:
        raise TracekitError("a pull from Prometheus covers at most 31 days: give a later --since")
    if out.is_dir() or (out.exists() and next(text_lines(sniff(out), []), _FIRST_LINE) != _FIRST_LINE):
        raise TracekitError(f"{out} exists and was not pulled from Prometheus; it was left as it is")
    number, warnings, selector = 0, list[str](), _selector(wanted)
    with working("Pulling samples") as activity, replacing(out) as draft, draft.open("wb") as file:
        for start_ms in range(since_ms, until_ms, _PIECE_MS):
            lines = list(_lines(client, selector, start_ms, min(start_ms + _PIECE_MS, until_ms), warnings))
            text = "".join([_FIRST_LINE] * (start_ms == since_ms) + lines).encode()
            file.write(packed_for(out.name.lower(), text))
            number += len(lines)
            activity.text = f"Pulling samples: {number:,} so far"
        if not number:
            filters = " with that --service or --resource" if wanted.services or wanted.resource else ""
            raise TracekitError(
                f"{client.name} has no metric of an LLM engine{filters} from {clock_range(*window, with_date=True)}"
            )
    return Pulled(noun="sample", number=number, window=window, shortfalls=tuple(dict.fromkeys(warnings)))


def _selector(wanted: Wanted) -> str:
    """A service is a job."""
    filters = {"job": wanted.services} | {
        _LABELS.get(name, re.sub(r"\W", "_", name, flags=re.ASCII)): texts for name, texts in wanted.resource.items()
    }
    patterns = {"__name__": _NAMES} | {
        label: "|".join(re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", text) for text in texts)
        for label, texts in filters.items()
        if texts
    }
    return (
        "{"
        + ",".join(f"{label}=~{json.dumps(pattern, ensure_ascii=False)}" for label, pattern in patterns.items())
        + "}"
    )


def _lines(client: Client, selector: str, since_ms: int, until_ms: int, warnings: list[str]) -> Iterator[str]:
    """A piece that is too much for the server is halved."""
    try:
        answer = client.json(
            _QUERY, {"query": f"{selector}[{until_ms - since_ms}ms]", "time": f"{until_ms / 1000:.3f}"}
        )
    except Refusal as refusal:
        if refusal.is_about_access or until_ms - since_ms <= _LEAST_PIECE_MS or not _TOO_MUCH.search(str(refusal)):
            raise
        middle_ms = (since_ms + until_ms) // 2
        yield from _lines(client, selector, since_ms, middle_ms, warnings)
        yield from _lines(client, selector, middle_ms, until_ms, warnings)
        return
    warnings += [f"The server warns: {client.quoted(str(text))}" for text in answer.get("warnings") or ()]
    try:
        for series in answer["data"]["result"]:
            labels = dict(series["metric"])
            key = sample_key(labels.pop("__name__"), labels)
            # Older servers include the sample at a range's start, which is the last of the range before.
            times_ms = ((round(at_s * 1000), value) for at_s, value in series.get("values", ()))
            yield from (f"{key} {float(value)!r} {at_ms}\n" for at_ms, value in times_ms if at_ms > since_ms)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise TracekitError(f"{client.name}{_QUERY} did not answer as Prometheus does") from None


BACKEND = Backend(name="prometheus", title="Prometheus", recognizes=_recognizes, pull=_pull)
