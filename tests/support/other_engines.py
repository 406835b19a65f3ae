"""A simulated run as other engines would have traced it, so that its true ledger is known."""

import itertools
import json
from collections import defaultdict

from benchmarks.foreign_spans import span
from instrumented_engine.records import Arrival, Departure
from tracekit.formats.flat_spans import request_of


def write(path, spans):
    path.write_text(json.dumps(request_of(({"service.name": "any"}, None, one) for one in spans)) + "\n")
    return path


def lives(simulation):
    """Each request's arrival, its steps with its kind and output in each, its preemptions, and its departure."""
    steps, evictions = defaultdict(list), defaultdict(list)
    for step in simulation.steps:
        for key, kind, samples in zip(step.keys, step.kinds, step.output_tokens, strict=True):
            steps[key].append((step, kind, samples))
        for preemption in step.preemptions:
            evictions[preemption.key].append(step.start_ns)
    departures = {record.key: record for record in simulation.records if isinstance(record, Departure)}
    arrivals = (record for record in simulation.records if isinstance(record, Arrival))
    return [(arrival, steps[arrival.key], evictions[arrival.key], departures[arrival.key]) for arrival in arrivals]


def request_attributes(arrival, departure, **latencies_ns):
    return {
        "gen_ai.request.id": arrival.request_id,
        "gen_ai.usage.prompt_tokens": len(arrival.prompt),
        "gen_ai.usage.completion_tokens": len(departure.output),
        **{f"gen_ai.latency.{name}": ns / 1e9 for name, ns in latencies_ns.items()},
    }


def flat(simulation, engine):
    for arrival, steps, _, departure in lives(simulation):
        start_ns, scheduled_ns = arrival.arrival_ns, steps[0][0].start_ns
        first_ns, last_ns = next(step.end_ns for step, _, samples in steps if samples), steps[-1][0].end_ns
        times_ns = {"time_to_first_token": first_ns - start_ns, "e2e": last_ns - start_ns}
        times_ns["time_in_queue"], own = scheduled_ns - start_ns, {}
        if engine == "vllm-v1":
            taken_ns = next(step.start_ns for step in simulation.steps if step.start_ns >= arrival.queued_ns)
            times_ns["time_in_queue"] = scheduled_ns - taken_ns
            times_ns |= {"time_in_model_prefill": first_ns - scheduled_ns, "time_in_model_decode": last_ns - first_ns}
        elif engine == "vllm-v0":
            own = {"gen_ai.usage.num_sequences": 1}
        else:
            own = {"gen_ai.latency.kv_cache_transfer_time": 0.0}
        yield span("llm_request", start_ns, departure.end_ns, request_attributes(arrival, departure, **times_ns) | own)


def sglang(simulation, level=3, ranks=2):
    for arrival, steps, evictions, departure in lives(simulation):
        first_ns = next(step.end_ns for step, _, samples in steps if samples)
        attributes = request_attributes(arrival, departure, time_to_first_token=first_ns - arrival.arrival_ns)
        attributes |= {"rid": arrival.request_id, "module": "sglang::request", "gen_ai.usage.cached_tokens": 0}
        attributes["gen_ai.response.finish_reasons"] = '["length"]'
        yield (root := span(f" Req {arrival.request_id[:8]}", arrival.arrival_ns, departure.end_ns, attributes))
        yield (tokenizer := thread(root, "Tokenizer", 1))
        yield span("tokenize", arrival.arrival_ns, arrival.queued_ns, parent=tokenizer)
        taken_ns = next(step.start_ns for step in simulation.steps if step.start_ns >= arrival.queued_ns)
        for rank in range(ranks):
            events = [(ns, "retract", {}) for ns in evictions]
            for step, kind, _ in steps * (level == 3):
                mode = "decode" if kind == "decode" else "prefill"
                batch = {"bid": f"{rank}{step.step_id:07x}", "batch_size": len(step.keys), "forward_mode": mode}
                events.append((step.start_ns, "schedule", batch))
            yield (scheduler := thread(root, "Scheduler", 2 + rank, events, tp_rank=rank))
            yield span("prefill_waiting", taken_ns, steps[0][0].start_ns, parent=scheduler)
            yield from _forward_stages(scheduler, steps, first_ns, level)


def thread(root, label, pid, events=(), host="a1b2c3d4e5", **ranks):
    attributes = {"thread_label": label, "host_id": host, "pid": pid, **ranks}
    times_ns = root["startTimeUnixNano"], root["endTimeUnixNano"]
    return span(f"{label}(host:{host[:8]} | pid:{pid})", *times_ns, attributes, root, events)


def _forward_stages(scheduler, steps, first_ns, level):
    yield (prefill := span("prefill_forward", steps[0][0].start_ns, first_ns, parent=scheduler))
    yield (decode := span("decode_forward", first_ns, steps[-1][0].end_ns, parent=scheduler))
    loops, previous_ns, is_split = itertools.count(), None, False
    for step, kind, samples in steps:
        parent = prefill if step.end_ns <= first_ns else decode
        if kind == "decode" and level == 3:
            yield span("decode_loop", previous_ns, step.end_ns, {"decode_ct": next(loops)}, decode)
        elif kind != "decode" and (is_split or not samples):
            yield from [span("chunked_prefill", step.start_ns, step.end_ns, parent=parent)] * (level == 3)
        elif kind == "recompute":
            yield span("prefill_forward", step.start_ns, step.end_ns, parent=decode)
        previous_ns, is_split = step.end_ns, not samples
