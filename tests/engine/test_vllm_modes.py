"""The plug-in under speculation, pipelines, connectors, grammars and adapters, against a simulation's truth."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace as Bag

import numpy as np
import pytest

import tracekit
from benchmarks.plugin_accuracy import fetched, with_long_prompts
from benchmarks.simulated_vllm import MS, SimulatedVllm, chat
from instrumented_engine.records import Step
from instrumented_engine.telemetry.prefix_history import PrefixHistory
from tests.support.paper import attributes_of, read_spans
from tracekit.model.pipelines import time_alone_ns

thorough = pytest.mark.thorough


def steps_of(run):
    return [record for record in run.records if isinstance(record, Step)]


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def assert_sums(trace):
    rows = trace.requests()
    assert (list(rows.loc[:, "frontend_ns":].sum(axis=1)), rows.unexplained_ns.sum()) == (list(rows.e2e_ns), 0)
    assert trace.sql("FROM ledger WHERE ns < 0").empty


def adapter(number):
    return Bag(lora_int_id=number, lora_name=f"adapter-{number}")


@pytest.mark.parametrize(
    ("reason", "own", "settings"),
    [
        ("grammar", {"grammar_ns": 200 * MS}, {}),
        ("remote_kv", {"remote_tokens": 64, "fetch_ns": 200 * MS}, {}),
        ("remote_kv", {"remote_tokens": 64, "lookup_ns": 200 * MS}, {}),
        ("adapters", {"lora_request": adapter(2)}, {}),
        ("max_seqs", {"lora_request": adapter(2)}, {"max_seqs": 1}),
    ],
)
def test_a_wait_has_its_reason(reason, own, settings):
    first, second = chat(2, 1000)
    run = SimulatedVllm(**settings).run([replace(first, lora_request=adapter(1)), replace(second, **own)])
    reasons = Counter(step.wait_reason for step in steps_of(run) if step.num_waiting)
    assert list(reasons) == [reason]
    assert reasons[reason] > 15


@pytest.mark.parametrize("is_async", [False, True])
def test_a_wait_with_nothing_to_run_is_a_few_empty_steps(is_async):
    run = SimulatedVllm(is_async=is_async).run([replace(chat(1, 1)[0], grammar_ns=2500 * MS)])
    steps = steps_of(run)
    assert [(step.keys, step.wait_reason) for step in steps[:4]] == [([], "grammar")] * 3 + [([0], "none")]
    assert [step.end_ns for step in steps[:3]] == [step.start_ns for step in steps[1:4]]
    assert [step.step_id for step in steps] == list(range(len(steps)))


@pytest.mark.parametrize("is_async", [False, True])
def test_after_a_preemption_drafts_are_not_taken_for_recomputation(is_async):
    run = SimulatedVllm(drafts=4, acceptance=0.3, num_blocks=60, is_async=is_async).run(chat(12, 50))
    recorded = [kind for step in steps_of(run) for kind in step.kinds]
    assert "recompute" in recorded
    assert [kind == "decode" for kind in recorded] == [work.is_decode for batch in run.batches for work in batch.work]


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"is_async": True}, marks=thorough), pytest.param({"draft_chance": 0.4}, marks=thorough)],
)
def test_speculation_has_its_true_gaps_and_is_replayed(settings, tmp_path):
    run, rerun = (SimulatedVllm(drafts=4, max_seqs=slots, **settings).run(chat(40, 14)) for slots in (4, 8))
    trace = tracekit.open(run.write(tmp_path / "run.jsonl", "changes"))
    gaps_ns = np.concatenate([np.diff(times_ns) for _, times_ns in sorted(run.token_times_ns.items())])
    tokens = trace.sql("FROM tokens JOIN requests USING (request_no) WHERE token_no > 1 ORDER BY request_id, token_no")
    assert list(tokens.gap_ns) == list(gaps_ns)
    assert_sums(trace)

    diagnosis = trace.diagnose()
    for name, true_ns in (("itl_ms", gaps_ns), ("burst_gap_ms", gaps_ns[gaps_ns > 0])):
        assert list(diagnosis.metrics[name].values()) == pytest.approx(np.percentile(true_ns, [50, 90, 99]) / MS)
    tpots_ms = [np.diff(times_ns).mean() / MS for times_ns in run.token_times_ns.values()]
    assert diagnosis.metrics["tpot_ms"]["p50"] == pytest.approx(np.median(tpots_ms))
    assert causes(diagnosis) == ["queueing"]
    assert any("accepted drafts" in line for line in diagnosis.cannot_tell)

    prediction = trace.whatif(max_seqs=8)
    arrivals_s = {request.request_id: request.arrival_time for request in chat(40, 14)}
    real_ms = [times_ns[-1] / MS - 1000 * arrivals_s[name] for name, times_ns in rerun.token_times_ns.items()]
    assert max(abs(error) for name, error in prediction.replay_error.items() if "p50" in name) < 0.15
    assert prediction.metrics["e2e_ms"]["p50"] == pytest.approx(np.median(real_ms), rel=0.15)


@thorough
@pytest.mark.parametrize("change", [{"num_blocks": 70}, {"token_budget": 16, "max_seqs": 8}, {"disaggregate": True}])
def test_a_predicted_trace_of_speculation_has_the_predicted_figures(change, tmp_path):
    trace = tracekit.open(SimulatedVllm(drafts=4).run(chat(30, 20)).write(tmp_path / "run.jsonl"))
    prediction = trace.whatif(**change)
    saved = tracekit.open(prediction.save(tmp_path / "predicted.jsonl"))
    assert len(saved.sql("FROM tokens")) == len(trace.sql("FROM tokens"))
    for name in ("ttft_ms", "itl_ms", "burst_gap_ms", "e2e_ms"):
        assert saved.diagnose().metrics[name] == pytest.approx(prediction.metrics[name])


@thorough
@pytest.mark.parametrize(("draft_chance", "found"), [(1, ["low_acceptance"]), (0.5, [])])
def test_rejected_drafts_are_a_finding_only_where_they_cost(draft_chance, found, tmp_path):
    """A draft model adds two fifths to a step here, and a few streams' n-grams next to nothing."""
    run = SimulatedVllm(drafts=4, draft_chance=draft_chance, acceptance=0.15).run(chat(120, 14))
    assert causes(tracekit.open(run.write(tmp_path / "run.jsonl")).diagnose()) == found


def test_a_steps_time_alone_is_worked_out_from_a_pipelines_ends():
    rng, free_ns, starts_ns, ends_ns = np.random.default_rng(0), [0.0] * 3, [], [0.0] * 3
    true_ns = rng.choice([30.0, 33, 300], 200)
    for whole_ns in true_ns:
        starts_ns.append(at_ns := max(ends_ns[-3], *starts_ns[-1:], 0) + rng.choice([0, 7, 50]))
        for stage in range(3):
            at_ns = free_ns[stage] = max(at_ns, free_ns[stage]) + whole_ns / 3
        ends_ns.append(at_ns)
    own_starts_ns = np.maximum(starts_ns, ends_ns[2:-1])
    assert time_alone_ns(ends_ns[3:] - own_starts_ns, own_starts_ns - starts_ns, 3) == pytest.approx(true_ns)


@pytest.mark.parametrize(
    ("shares", "has_long_prompts", "is_declared"),
    [
        ((0.25,) * 4, False, True),
        pytest.param((0.25,) * 4, False, False, marks=thorough),
        pytest.param((0.45, 0.55), True, True, marks=thorough),
    ],
)
def test_a_pipeline_books_its_true_interference(shares, has_long_prompts, is_declared, tmp_path):
    requests = chat(40, 6, output=60)
    run = SimulatedVllm(stage_shares=shares, token_budget=8192)
    run.run(with_long_prompts(requests, every=8) if has_long_prompts else requests)
    if not is_declared:  # As an earlier release of the plug-in wrote it.
        del run.resource["tracekit.engine.pipeline_stages"]
    trace = tracekit.open(run.write(tmp_path / "run.jsonl"))
    assert_sums(trace)
    booked_ns = trace.requests().interference_ns.sum()
    assert booked_ns == pytest.approx(run.interference_ns, rel=0.1)
    assert trace.sql("FROM blame").interference_ns.sum() == pytest.approx(booked_ns, rel=1e-3)
    drawn = trace.sql("SELECT phase, sum(end_ns - start_ns) AS ns FROM waterfall(20) GROUP BY ALL ORDER BY ALL")
    booked = trace.sql("SELECT phase, sum(ns) AS ns FROM ledger WHERE request_no = 20 GROUP BY ALL ORDER BY ALL")
    assert drawn.equals(booked)
    diagnosis = trace.diagnose()
    assert causes(diagnosis) == ["prefill_interference"] * has_long_prompts
    assert any(f"pipeline of {len(shares)} stages" in line for line in diagnosis.cannot_tell)
    with pytest.raises(tracekit.TracekitError, match=f"{len(shares)} pipeline stages"):
        trace.whatif(max_seqs=8)


def test_fetched_kv_is_no_cache_hit_and_its_wait_is_no_stall(tmp_path):
    requests = fetched(chat(25, 0.5, prompt=2000, output=20), fetch_ms=300)
    requests[0].local_tokens, requests[0].remote_tokens = 32, 64
    trace = tracekit.open(SimulatedVllm().run(requests).write(tmp_path / "run.jsonl"))
    rows = trace.sql("FROM requests ORDER BY request_no")
    assert list(rows.cached_tokens) == [32] + [0] * 24
    assert list(rows.remote_tokens) == [64, *(rows.input_tokens[1:] - 1)]
    waited_ns = trace.sql("FROM queue_reasons WHERE reason = 'remote_kv'").ns
    assert list(waited_ns) == pytest.approx([300 * MS] * 25, rel=0.1)
    diagnosis = trace.diagnose()
    assert (causes(diagnosis), diagnosis.problems) == (["held_back"], [])
    assert "KV from another machine" in diagnosis.findings[0].summary
    assert abs(trace.whatif(prefix_caching=False).replay_error["ttft_p50_ms"]) < 0.05


@pytest.mark.parametrize(("prefix_caching", "salt"), [(True, None), (True, "other"), (False, None)])
def test_what_a_connector_supplied_was_not_lost(prefix_caching, salt):
    history, prompt = PrefixHistory(4, prefix_caching), list(range(101))
    history.remember(0, prompt, None)
    assert [history.explain(prompt, salt, supplied).lost_tokens for supplied in (0, 60, 100)] == [100, 40, 0]


@thorough
def test_all_of_it_at_once_reads_the_same_at_every_detail(tmp_path):
    requests = chat(40, 8)
    fetched(requests[::4], 200)
    for request in requests[1::4]:
        request.grammar_ns = 300 * MS
    run = SimulatedVllm(drafts=3, stage_shares=(0.5, 0.5), num_blocks=90).run(requests)
    answers = []
    for detail in ("full", "steps", "changes"):
        trace = tracekit.open(path := run.write(tmp_path / f"{detail}.jsonl", detail))
        assert_sums(trace)
        assert sum("tracekit.cache.remote_tokens" in attributes_of(span) for span in read_spans(path)) == 10
        views = [trace.sql(f"FROM {view} ORDER BY ALL").to_csv() for view in ("ledger", "queue_reasons", "tokens")]
        answers.append((views, [(finding.cause, finding.cost_ns) for finding in trace.diagnose().findings]))
    assert answers[0] == answers[1] == answers[2]
