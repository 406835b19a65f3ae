"""Hand-made traces whose answers can be worked out on paper. Times are in milliseconds."""

import gzip
import itertools
import json

from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.spans import Span, SpanId

MS = 1_000_000
EPOCH_NS = 1_790_000_000_000_000_001  # Odd, so that a trip through a double would show.

_ids = itertools.count(1)


def prefill(key, tokens, context=0, out=1, kind="prefill"):
    return (key, kind, tokens, context, out)


def decode(key, context=10):
    return (key, "decode", 1, context, 1)


class Paper:
    def __init__(self, run="paper", instance="engine-0", **settings):
        self.resource = {
            "service.instance.id": instance,
            "tracekit.schema.version": 1,
            "tracekit.run.name": run,
            **{f"tracekit.engine.{name}": value for name, value in settings.items()},
        }
        self.spans = []
        self.roots = {}
        self._next_step_id = 0

    def request(self, key, start, end, *, queue=None, out=1, status="ok", request_id=None, **attributes):
        self.roots[key] = SpanId(next(_ids), next(_ids))
        identity = {
            "gen_ai.response.id": request_id or f"r{key}",
            "tracekit.request.key": key,
            "gen_ai.usage.input_tokens": 10,
        }
        if end is None:
            self.child(key, "request_arrived", start, start, **identity)
        else:
            closing = {"gen_ai.usage.output_tokens": out, "tracekit.request.status": status}
            self.add("request", start, end, identity | closing | attributes, self.roots[key])
        if queue:
            self.child(key, "queue", *queue)

    def child(self, key, name, start, end, **attributes):
        root = self.roots[key]
        self.add(name, start, end, attributes, SpanId(root.trace_id, next(_ids)), root.span_id)

    def step(self, start, end, *members, wait_reason="none", skip_ids=0, **extra):
        self._next_step_id += skip_ids
        columns = ("requests", "kinds", "new_tokens", "context_tokens", "output_tokens")
        attributes = {"id": self._next_step_id, "wait_reason": wait_reason, "num_waiting": 0, "kv_blocks_used": 1}
        attributes |= {name: [member[index] for member in members] for index, name in enumerate(columns)} | extra
        self.add(
            "engine_step",
            start,
            end,
            {f"tracekit.step.{name}": value for name, value in attributes.items() if value is not None},
        )
        self._next_step_id += 1

    def pause(self, start, end):
        self.add("host_pause", start, end, {"tracekit.pause.reason": "gc"})

    def add(self, name, start, end, attributes, span_id=None, parent=None):
        span_id = span_id or SpanId(next(_ids), next(_ids))
        times = (EPOCH_NS + round(start * MS), EPOCH_NS + round(end * MS))
        self.spans.append(Span(name, span_id, parent, *times, attributes))

    def write(self, path):
        with path.open("ab") as file:
            file.write(encode_line(self.resource, self.spans))
        return path


def one_stall(**options):
    """r0 streams at 10 ms a step; r1 arrives mid-step and its prompt adds 90 ms to the next."""
    paper = Paper(**options)
    paper.request(0, 0, 143, queue=(1, 2), out=5)
    paper.request(1, 25, 133, queue=(26, 32), **{"gen_ai.usage.input_tokens": 90})
    paper.step(2, 12, prefill(0, 10))
    paper.step(12, 22, decode(0))
    paper.step(22, 32, decode(0))
    paper.step(32, 132, decode(0), prefill(1, 90))
    paper.step(132, 142, decode(0))
    return paper


def lone_request():
    """One trace as a backend holds it. Its prompt has two chunks, step 13 is long, and the host stops after step 14."""
    paper = Paper()
    paper.request(7, 0, 355, queue=(1, 2), out=9)

    def took(name, step_id, start, end, new_tokens, context_tokens):
        facts = {"step.id": step_id, "new_tokens": new_tokens, "context_tokens": context_tokens}
        paper.child(7, name, start, end, **{f"tracekit.{key}": fact for key, fact in facts.items()})

    took("prefill_chunk", 10, 2, 12, 6, 0)
    took("prefill_chunk", 11, 12, 22, 4, 6)
    for number, times in enumerate([(22, 32), (32, 292), (292, 302), *((at, at + 10) for at in range(304, 354, 10))]):
        took("decode_step", 12 + number, *times, 1, 10 + number)
    return paper


def phases_ms(trace, request_id):
    found = trace.sql("SELECT phase, sum(ns) AS ns FROM ledger WHERE request_id = ? GROUP BY phase", [request_id])
    return {phase: round(ns / MS, 2) for phase, ns in zip(found.phase, found.ns, strict=True) if ns > MS / 200}


def read_spans(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        requests = [json.loads(line) for line in file]
    return [span for request in requests for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]]


def attributes_of(span):
    def plain(value):
        ((kind, item),) = value.items()
        if kind == "arrayValue":
            return [plain(element) for element in item["values"]]
        return int(item) if kind == "intValue" else item

    return {attribute["key"]: plain(attribute["value"]) for attribute in span["attributes"]}


def copy_without(source, target, is_lost):
    """A damaged copy: every span for which `is_lost` holds is gone."""
    with target.open("w") as file:
        for line in source.read_text().splitlines():
            request = json.loads(line)
            scope = request["resourceSpans"][0]["scopeSpans"][0]
            scope["spans"] = [span for span in scope["spans"] if not is_lost(span)]
            file.write(json.dumps(request) + "\n")
    return target
