"""Diagnoses every generated incident and healthy load from its client's spans alone."""

import json
import os
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from benchmarks.reference import generator, require_shared
from benchmarks.reporting import markdown_table
from tracekit.formats.flat_spans import FlatSpan, attributes_of, request_of

_TARGETS = ("unchunked", "one_slot")
_TARGET_SEEDS, _HEALTHY_SEEDS, _FAULT_SEEDS = range(301, 311), range(301, 306), range(301, 303)
_OUTCOMES = ("the planted cause", "a true symptom", "unknown", "nothing", "a false finding")
_SOUND_SHARE = 0.8
_EPOCH_NS = 1_790_000_000 * 10**9
_STALLS = """
    SELECT culprit.request_id AS culprit, victim.request_id AS victim, ns FROM stalls
    JOIN requests AS culprit ON culprit.request_no = culprit_no JOIN requests AS victim ON victim.request_no = victim_no
"""


def main(
    seeds: Annotated[list[int] | None, typer.Option("--seed")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case")] = None,
) -> None:
    require_shared()
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    counts: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    for case in cases or generator().CASES:
        causes = generator().CASES[case][2]["causes"]
        kind = case if case in _TARGETS else "other faults" if causes else "healthy"
        for seed in seeds or {"other faults": _FAULT_SEEDS, "healthy": _HEALTHY_SEEDS}.get(kind, _TARGET_SEEDS):
            site, _ = generator().simulate(case, seed, bad=True)
            for has_lengths in (True, False):
                outcome, found = _score(site, causes, has_lengths=has_lengths)
                counts[kind, has_lengths][outcome] += 1
                typer.echo(f"{case} {seed} {'with' if has_lengths else 'without'} lengths: {outcome} {found}", err=True)
    body = [
        [kind, "yes" if has_lengths else "no", count.total(), *(count[outcome] for outcome in _OUTCOMES)]
        for (kind, has_lengths), count in counts.items()
    ]
    print(markdown_table(["case", "prompt lengths", "runs", *_OUTCOMES], body))


def write_client_spans(site: Any, path: Path, *, has_lengths: bool) -> Path:
    """What the clients of one of the generator's sites saw."""
    with path.open("w") as file:
        for number, request in enumerate(site.requests, start=1):
            start_ns, seen_ns = request.sent - request.client_delay, site.seen_at(request)
            done_ns = max([request.end, *seen_ns])
            end_ns = min(done_ns, request.sent + request.patience) if request.patience else done_ns
            attributes = {
                "gen_ai.response.id": request.id,
                "tracekit.request.status": "ok" if end_ns == done_ns else "aborted",
                "tracekit.client.send_delay_ns": request.client_delay,
                "tracekit.client.token_offsets_ns": [ns - start_ns for ns in seen_ns if ns <= end_ns],
                **({"gen_ai.usage.input_tokens": request.prompt} if has_lengths else {}),
            }
            span = {"name": "client_request", "traceId": f"{number:032x}", "spanId": f"{number:016x}"}
            times = {"startTimeUnixNano": _EPOCH_NS + start_ns, "endTimeUnixNano": _EPOCH_NS + end_ns}
            flat: FlatSpan = ({}, None, {**span, **times, "attributes": attributes_of(attributes)})
            print(json.dumps(request_of([flat])), file=file)
    return path


def _score(site: Any, causes: list[str], *, has_lengths: bool) -> tuple[str, list[str]]:
    """By the first finding, unless any of them is false."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tracekit.open(write_client_spans(site, Path(folder) / "client.jsonl", has_lengths=has_lengths)) as trace,
    ):
        findings = trace.diagnose(test_advice=False).findings
        found = [finding.cause for finding in findings]
        if not all(finding.cause in (*causes, "unknown") or _is_true(site, trace, finding) for finding in findings):
            return "a false finding", found
    if not found or found[0] == "unknown":
        return "unknown" if found else "nothing", found
    return "the planted cause" if found[0] in causes else "a true symptom", found


def _is_true(site: Any, trace: tracekit.Trace, finding: tracekit.Finding) -> bool:
    """By the engines' own steps: they were full at the number named, or ran those prompts beside those streams."""
    if finding.cause == "queueing":
        were_full = all(any(step["wait_reason"] == "max_seqs" for *_, step in one.steps) for one in site.engines)
        return were_full and f"no more than {site.max_seqs * len(site.engines)} " in finding.summary
    pairs = set()
    for engine in site.engines:
        paused = {step_id for *_, step_id in engine.pauses}
        for step in (step for *_, step in engine.steps if "prefill" in step["kinds"] and step["id"] not in paused):
            members = {
                f"cmpl-{engine.name}-{key}": kind for key, kind in zip(step["requests"], step["kinds"], strict=True)
            }
            pairs |= {(one, other) for one in members if members[one] == "prefill" for other in members}
    stalls = trace.sql(_STALLS)
    sound_ns = sum(ns for culprit, victim, ns in stalls.to_numpy() if (culprit, victim) in pairs)
    return finding.cause == "prefill_interference" and bool(sound_ns >= _SOUND_SHARE * stalls.ns.sum())


if __name__ == "__main__":
    typer.run(main)
