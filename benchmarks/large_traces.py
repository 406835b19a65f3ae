"""Simulated traces of any size, and the script that people would otherwise read them with."""

import json
from pathlib import Path

import pandas as pd

from benchmarks.reporting import OUT
from benchmarks.simulation import Costs, Simulation, make_limits
from tracekit.experiments.traffic import Traffic, merged

REQUESTS_PER_MILLION_SPANS = 4900

_FACTS = {
    "tracekit.device.peak_flops": 4e14,
    "tracekit.device.peak_bytes_per_s": 3e12,
    "tracekit.model.parameters": 8 * 10**9,
    "tracekit.model.weight_bytes": 16 * 10**9,
    "tracekit.model.kv_bytes_per_token": 2**17,
}


def large_trace(num_requests: int, max_seqs: int = 256) -> Path:
    """Chats with the odd long document, at full detail. It is kept for next time."""
    path = OUT / f"large-{num_requests}-{max_seqs}.jsonl"
    if not path.exists():
        traffic = Traffic(Costs().calibration(), seed=0)
        chats = traffic.chats(traffic.arrivals(num_requests, 10), (100, 300))
        documents = traffic.documents(traffic.arrivals(num_requests // 100, 1000), 60)
        simulation = Simulation(make_limits(chunked_prefill=False, max_seqs=max_seqs)).run(merged(chats, documents))
        draft = OUT / "large.jsonl"
        OUT.mkdir(exist_ok=True)
        draft.unlink(missing_ok=True)
        simulation.write(draft, detail="full", facts=_FACTS).rename(path)
    return path


def parse_into_pandas(path: Path) -> pd.DataFrame:
    with path.open() as file:
        return pd.DataFrame(
            {
                "trace_id": span["traceId"],
                "span_id": span["spanId"],
                "parent_span_id": span.get("parentSpanId"),
                "name": span["name"],
                "start_ns": int(span["startTimeUnixNano"]),
                "end_ns": int(span["endTimeUnixNano"]),
                **{item["key"]: next(iter(item["value"].values())) for item in span["attributes"]},
            }
            for line in file
            for resource in json.loads(line)["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        )
