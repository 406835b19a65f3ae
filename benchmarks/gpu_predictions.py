"""What-ifs between real GPU runs of one load that differ in their token budget alone."""

import json
from itertools import permutations
from pathlib import Path
from statistics import median
from typing import Any

import tracekit
from benchmarks.reference import SHARED, require_shared
from benchmarks.reporting import OUT, markdown_table
from tracekit.formats.flat_spans import attributes_of, request_of
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.ranges import direction
from tracekit.store.database import rows
from tracekit.trace import connection

_JUDGED = ("ttft_p50_ms", "e2e_p50_ms", "ttft_p99_ms", "itl_p99_ms")
# Each run opens with a burst of its own.
_SINCE_S = 60
_SAME_RATE = 0.15


def main() -> None:
    require_shared()
    paths = sorted((SHARED / "data/gpu/steps").glob("*.jsonl.gz"))
    runs = {path.name.removesuffix(".jsonl.gz"): tracekit.open(path).select(since_s=_SINCE_S) for path in paths}
    pairs = [pair for pair in permutations(runs, 2) if _differ_in_budget_alone(*(runs[name] for name in pair))]
    measured = {name: run.diagnose(test_advice=False).metrics for name, run in runs.items()}
    OUT.mkdir(exist_ok=True)
    reduced = {
        name: as_vllms_own_spans(tracekit.open(path), OUT / "reduced.jsonl")
        for name, path in zip(runs, paths, strict=True)
    }
    for title, sources, is_told in (
        ("From steps", runs, False),
        ("From vLLM's own spans, with the budget given", reduced, True),
        ("From vLLM's own spans alone", reduced, False),
    ):
        results = {}
        for before, after in pairs:
            recorded = {"token_budget": _budget(runs[before])} if is_told else {}
            selection = sources[before].select(since_s=_SINCE_S)
            prediction = selection.whatif(token_budget=_budget(runs[after]), recorded=recorded)
            guess = (
                f" (inferred: {prediction.inferred['token_budget']})" if "token_budget" in prediction.inferred else ""
            )
            label = f"{before}{guess} to {_budget(runs[after])}"
            results[label] = prediction, measured[before], measured[after]
        print(f"{title}\n\n{_table(results)}\n")
    print(f"vLLM's own request times, with nothing changed\n\n{_unchanged_table()}")


def as_vllms_own_spans(trace: tracekit.Trace, path: Path) -> tracekit.Trace:
    """One flat span a request, with only what vLLM V1 puts on it."""

    def span(request: dict[str, Any]) -> dict[str, Any]:
        times_ns = {
            "time_in_queue": request["first_step_ns"] - request["queued_ns"],
            "time_in_model_prefill": request["first_token_ns"] - request["first_step_ns"],
            "time_in_model_decode": request["last_token_ns"] - request["first_token_ns"],
            "time_to_first_token": request["ttft_ns"],
            "e2e": request["e2e_ns"],
        }
        attributes = {
            "gen_ai.request.id": request["request_id"],
            "gen_ai.usage.prompt_tokens": request["input_tokens"],
            "gen_ai.usage.completion_tokens": request["output_tokens"],
            **{f"gen_ai.latency.{name}": ns / 1e9 for name, ns in times_ns.items()},
        }
        ids = {"traceId": request["trace_id"], "spanId": request["span_id"], "name": "llm_request"}
        times = {"startTimeUnixNano": request["start_ns"], "endTimeUnixNano": request["end_ns"]}
        return ids | times | {"attributes": attributes_of(attributes)}

    requests = rows(connection(trace), "FROM _requests WHERE ttft_ns IS NOT NULL")
    path.write_text(json.dumps(request_of(({}, None, span(request)) for request in requests)) + "\n")
    return tracekit.open(path)


def _budget(trace: tracekit.Trace) -> int:
    return int(trace.sql("SELECT token_budget FROM instances").token_budget[0])


def _differ_in_budget_alone(one: tracekit.Trace, other: tracekit.Trace) -> bool:
    query = "SELECT any_value(model), count(*) / (max(start_ns) - min(start_ns)) FROM requests, instances"
    (model, rate), (other_model, other_rate) = (trace.sql(query).iloc[0] for trace in (one, other))
    return model == other_model and abs(rate / other_rate - 1) < _SAME_RATE and _budget(one) != _budget(other)


def _table(results: dict[str, tuple[tracekit.Prediction, dict[str, Any], dict[str, Any]]]) -> str:
    errors: dict[str, list[float]] = {name: [] for name in _JUDGED}
    body, held, claims = [], [], []
    for label, (prediction, before, real) in results.items():
        cells = [label]
        for name in _JUDGED:
            truth, predicted = figure(real, name), figure(prediction.metrics, name)
            assert truth and predicted
            errors[name].append(abs(predicted / truth - 1))
            cells.append(f"{truth:,.0f} ms, {predicted / truth - 1:+.0%}")
        body.append(cells)
        for name, span in prediction.ranges.items():
            if (truth := figure(real, name)) and name.endswith("_ms"):
                held.append(span["low"] <= truth <= span["high"])
                if span["direction"] != "unclear":
                    claims.append(span["direction"] == direction(name, figure(before, name), truth, truth))
    body.append(["median error", *(f"{median(errors[name]):.1%}" for name in _JUDGED)])
    table = markdown_table(["recorded run, and new budget", *(HEADLINES[name] for name in _JUDGED)], body)
    return (
        f"{table}\n\nThe range holds the truth in {sum(held)} of {len(held)} latency figures. "
        f"Of {len(claims)} directions claimed, {len(claims) - sum(claims)} are wrong."
    )


def _unchanged_table() -> str:
    names, body = ("ttft_p50_ms", "e2e_p50_ms", "ttft_p99_ms", "output_tokens_per_s"), []
    for path in sorted((SHARED / "data/gpu/requests").glob("*.otlp.json.gz")):
        prediction = tracekit.open(path).whatif()
        inferred = ", ".join(f"{name} {setting:,}" for name, setting in prediction.inferred.items())
        body.append([path.name.split(".")[0], inferred, *(f"{prediction.replay_error[name]:+.0%}" for name in names)])
    return markdown_table(["run", "inferred", *(HEADLINES[name] for name in names)], body)


if __name__ == "__main__":
    main()
