"""A busy replica at 10 ms a step, for any length of time, as each source would have recorded it."""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.foreign_spans import Span, span
from benchmarks.simulation import EPOCH_NS, Costs, Simulation, make_limits
from instrumented_engine.config import Detail
from instrumented_engine.scheduling.plan import Member
from tracekit.formats.flat_spans import request_of
from tracekit.formats.workloads.request import Request

STEP_NS = 10_000_000
_MEAN_OUTPUT_TOKENS = 300
_PROMPT_TOKEN_NS = 10_000
_LONG_PROMPT_TOKENS, _LONG_PROMPT_CHANCE = 8000, 0.005
_SPANS_PER_LINE = 500


class _Served(NamedTuple):
    request: Request
    request_id: str
    token_times_ns: list[int]
    """Since the epoch. The step that made the first began at `scheduled_ns`."""
    scheduled_ns: int

    @property
    def arrival_ns(self) -> int:
        return EPOCH_NS + self.request.arrival_ns


class _FlatCosts(Costs):
    """The same step at any batch size, so that two sizes differ only in what is in their steps."""

    def decode_ns(self, members: list[Member]) -> float:
        return 0.85 * STEP_NS

    def total_ns(self, members: list[Member]) -> float:
        prompt_tokens = sum(member.new_tokens for member in members if member.kind != "decode")
        return self.decode_ns(members) + prompt_tokens * _PROMPT_TOKEN_NS


def num_requests_in(minutes: float, seqs: int) -> int:
    return round(minutes * 60e9 * seqs / (_MEAN_OUTPUT_TOKENS * STEP_NS))


def simulate(
    num_requests: int,
    seqs: int = 256,
    slow_steps: dict[int, float] | None = None,
    mean_output_tokens: int = _MEAN_OUTPUT_TOKENS,
) -> Simulation:
    limits = make_limits(max_seqs=seqs + seqs // 8, num_blocks=200 * seqs, chunked_prefill=False, prefix_caching=False)
    return Simulation(limits, _FlatCosts(step_ns=STEP_NS), slow_steps=slow_steps or {}).run(
        _workload(num_requests, seqs, mean_output_tokens)
    )


def write_load(path: Path, source: str, num_requests: int, seqs: int = 256, detail: Detail = "steps") -> Path:
    """About `seqs` requests are running at any time."""
    if source == "tracekit":
        return simulate(num_requests, seqs).write(path, detail)
    spans = (one for served in _serve(_workload(num_requests, seqs)) for one in OTHER_SOURCES[source](served))
    with path.open("w") as file:
        while some := list(islice(spans, _SPANS_PER_LINE)):
            file.write(json.dumps(request_of(({}, None, one) for one in some), separators=(",", ":")) + "\n")
    return path


def _workload(num_requests: int, seqs: int, mean_output_tokens: int = _MEAN_OUTPUT_TOKENS) -> list[Request]:
    rng, arrival_ns, workload = random.Random(0), 0.0, []
    for _ in range(num_requests):
        arrival_ns += rng.expovariate(seqs / (mean_output_tokens * STEP_NS))
        prompt = _LONG_PROMPT_TOKENS if rng.random() < _LONG_PROMPT_CHANCE else rng.randint(30, 230)
        output = rng.randint(mean_output_tokens // 3, 5 * mean_output_tokens // 3)
        workload.append(Request(arrival_ns=round(arrival_ns), input_tokens=prompt, output_tokens=output))
    return workload


def _serve(workload: list[Request]) -> Iterator[_Served]:
    """With no limits to keep, so that the cost follows steps and requests."""
    edges_ns, waiting = [EPOCH_NS], list(enumerate(workload))[::-1]
    ending: defaultdict[int, list[tuple[int, Request, int]]] = defaultdict(list)
    while waiting or ending:
        step, prompt_tokens = len(edges_ns) - 1, 0
        while waiting and EPOCH_NS + waiting[-1][1].arrival_ns < edges_ns[-1]:
            number, request = waiting.pop()
            ending[step + request.output_tokens - 1].append((number, request, step))
            prompt_tokens += request.input_tokens or 0
        edges_ns.append(edges_ns[-1] + round(0.85 * STEP_NS) + prompt_tokens * _PROMPT_TOKEN_NS)
        for number, request, first_step in ending.pop(step, ()):
            yield _Served(request, f"req-{number}", edges_ns[first_step + 1 :], edges_ns[first_step])


def _root(name: str, served: _Served, others: dict[str, Any], **latencies_ns: int) -> Span:
    first_ns, last_ns = served.token_times_ns[0], served.token_times_ns[-1]
    latencies_ns |= {"time_to_first_token": first_ns - served.arrival_ns, "e2e": last_ns - served.arrival_ns}
    attributes = {
        "gen_ai.request.id": served.request_id,
        "gen_ai.usage.prompt_tokens": served.request.input_tokens,
        "gen_ai.usage.completion_tokens": served.request.output_tokens,
        **{f"gen_ai.latency.{what}": ns / 1e9 for what, ns in latencies_ns.items()},
    }
    return span(name, served.arrival_ns, last_ns, attributes | others)


def _vllm(served: _Served) -> list[Span]:
    first_ns, last_ns = served.token_times_ns[0], served.token_times_ns[-1]
    prefill_ns, decode_ns = first_ns - served.scheduled_ns, last_ns - first_ns
    return [
        _root(
            "llm_request", served, {}, time_in_queue=0, time_in_model_prefill=prefill_ns, time_in_model_decode=decode_ns
        )
    ]


def _trtllm(served: _Served) -> list[Span]:
    return [
        _root(
            "llm_request", served, {}, time_in_queue=served.scheduled_ns - served.arrival_ns, kv_cache_transfer_time=0
        )
    ]


def _sglang(served: _Served) -> list[Span]:
    first_ns, last_ns = served.token_times_ns[0], served.token_times_ns[-1]
    root = _root(f" Req {served.request_id}", served, {"rid": served.request_id})
    labels = {"thread_label": "Scheduler", "host_id": "a1b2c3d4", "pid": 1}
    thread = span("Scheduler(host:a1b2c3d4 | pid:1)", served.arrival_ns, last_ns, labels, root)
    prefill = span("prefill_forward", served.scheduled_ns, first_ns, {}, thread)
    return [root, thread, prefill, span("decode_forward", first_ns, last_ns, {}, thread)]


def _client(served: _Served) -> list[Span]:
    offsets_ns = [time_ns - served.arrival_ns for time_ns in served.token_times_ns]
    attributes = {"gen_ai.response.id": served.request_id, "tracekit.client.token_offsets_ns": offsets_ns}
    return [span("client_request", served.arrival_ns, served.token_times_ns[-1], attributes)]


OTHER_SOURCES: dict[str, Callable[[_Served], Iterable[Span]]] = {
    "vllm": _vllm,
    "trtllm": _trtllm,
    "sglang": _sglang,
    "client": _client,
}
