import pandas as pd
import pytest

import tracekit
from tests.support.paper import MS, Paper, decode, one_stall, phases_ms, prefill


@pytest.fixture
def opened(tmp_path):
    return lambda paper: tracekit.open(paper.write(tmp_path / "paper.jsonl"))


def reasons_ms(trace, request_id):
    found = trace.sql("FROM queue_reasons WHERE request_id = ?", [request_id])
    return dict(zip(found.reason, found.ns / MS, strict=True))


def test_a_mixed_step_is_split_and_the_prompt_is_blamed(opened):
    trace = opened(one_stall())
    assert phases_ms(trace, "r0") == {
        "frontend": 1,
        "queue": 1,
        "prefill": 10,
        "decode": 40,
        "interference": 90,
        "delivery": 1,
    }
    assert phases_ms(trace, "r1") == {"frontend": 1, "queue": 6, "prefill": 90, "prefill_wait": 10, "delivery": 1}
    (culprit,) = trace.blame().itertuples()
    assert (culprit.request_id, round(culprit.interference_ns / MS), culprit.victims) == ("r1", 90, 1)
    estimated = trace.sql("SELECT DISTINCT phase FROM ledger WHERE is_estimate AND request_id = 'r0'")
    assert set(estimated.phase) == {"decode", "interference"}


def test_metrics(opened):
    trace = opened(one_stall())
    requests = trace.requests()
    assert requests.ttft_ns.tolist() == [12 * MS, 107 * MS]
    assert requests.tpot_ns[0] == 32.5 * MS
    assert pd.isna(requests.tpot_ns[1])
    metrics = trace.diagnose().metrics
    assert metrics["itl_ms"] == pytest.approx({"p50": 10, "p90": 73, "p99": 97.3})
    assert metrics["output_tokens_per_s"] == pytest.approx(6 / 0.143)


def test_prompts_share_a_step_by_their_work_and_skipped_streams_blame_them(opened):
    paper = Paper()
    paper.request(0, 0, 60, queue=(0, 0), out=2)
    paper.request(1, 10, 50, queue=(10, 10))
    paper.request(2, 10, 50, queue=(10, 10))
    paper.request(3, 30, 60, queue=(30, 60), out=0, status="aborted")
    paper.step(0, 10, prefill(0, 10))
    paper.step(10, 50, prefill(1, 10), prefill(2, 30))
    paper.step(50, 60, decode(0), wait_reason="max_seqs")
    trace = opened(paper)
    assert phases_ms(trace, "r0") == {"prefill": 10, "interference": 40, "decode": 10}
    assert phases_ms(trace, "r1") == {"prefill": 10, "prefill_wait": 30}
    blame = trace.blame()
    assert blame.request_id.tolist() == ["r2", "r1"]
    assert (blame.interference_ns / MS).tolist() == pytest.approx([30, 10], abs=0.01)
    assert (blame.queue_delay_ns / MS).tolist() == pytest.approx([15, 5], abs=0.01)
    assert reasons_ms(trace, "r3") == {"running_step": 20, "max_seqs": 10}
    assert pd.isna(trace.requests().ttft_ns[3])


def test_pauses_and_gaps_are_host_time_but_the_queue_wins(opened):
    paper = Paper()
    paper.request(0, 0, 50, queue=(0, 0), out=3)
    paper.request(1, 18, 50, queue=(18, 50), out=0, status="aborted")
    paper.step(0, 10, prefill(0, 10))
    paper.step(10, 35, decode(0))
    paper.pause(15, 25)
    paper.pause(20, 30)
    paper.step(40, 50, decode(0), wait_reason="kv_blocks")
    trace = opened(paper)
    assert phases_ms(trace, "r0") == {"prefill": 10, "decode": 20, "host": 20}
    assert phases_ms(trace, "r1") == {"queue": 32}
    assert reasons_ms(trace, "r1") == {"host": 17, "running_step": 5, "kv_blocks": 10}


def test_an_overlapping_step_counts_from_its_predecessors_end(opened):
    paper = Paper()
    paper.request(0, 0, 30, queue=(0, 0), out=3)
    paper.step(0, 10, prefill(0, 10))
    paper.step(4, 20, decode(0))
    paper.step(12, 30, decode(0))
    assert phases_ms(opened(paper), "r0") == {"prefill": 10, "decode": 20}


def test_preemption_and_recomputation(opened):
    paper = Paper()
    paper.request(0, 0, 70, queue=(0, 0), out=3)
    paper.child(0, "preempted", 10, 30, **{"tracekit.step.id": 1, "tracekit.preemption.by": 5})
    paper.step(0, 10, prefill(0, 10))
    paper.step(10, 30, decode(5))
    paper.step(30, 40, prefill(0, 6, out=0, kind="recompute"))
    paper.step(40, 50, decode(5))
    paper.step(50, 60, prefill(0, 5, context=6, kind="recompute"))
    paper.step(60, 70, decode(0))
    assert phases_ms(opened(paper), "r0") == {"prefill": 10, "preempted": 20, "recompute": 30, "decode": 10}


def test_unfinished_requests_end_at_the_last_record_in_the_state_they_were_in(opened):
    paper = Paper()
    for key in (0, 1):
        paper.request(key, 0, None, queue=(0, 0))
    paper.request(2, 3, None)
    paper.child(2, "tokenize", 3, 5)
    paper.step(0, 10, prefill(0, 10), prefill(1, 10))
    paper.step(10, 20, decode(0), preempted=[1], wait_reason="kv_blocks")
    trace = opened(paper)
    assert trace.requests().status.tolist() == ["unfinished"] * 3
    assert phases_ms(trace, "r0") == {"prefill": 5, "prefill_wait": 5, "decode": 10}
    assert phases_ms(trace, "r1") == {"prefill": 5, "prefill_wait": 5, "preempted": 10}
    assert phases_ms(trace, "r2") == {"frontend": 2, "queue": 15}


def test_missing_steps_are_unexplained_and_never_a_long_gap(opened):
    paper = Paper()
    paper.request(0, 0, 60, queue=(0, 0), out=6)
    paper.request(1, 20, 60, queue=(20, 20), out=4)
    paper.step(0, 10, prefill(0, 10))
    paper.step(10, 20, decode(0))
    paper.step(50, 60, decode(0), decode(1), skip_ids=3)
    trace = opened(paper)
    assert phases_ms(trace, "r0") == {"prefill": 10, "decode": 20, "unexplained": 30}
    assert trace.requests().worst_gap_ns[0] == 10 * MS
    assert pd.isna(trace.requests().ttft_ns[1])


def test_a_request_crosses_from_a_prefill_worker_to_a_decode_worker(tmp_path):
    first, second = Paper(instance="prefill"), Paper(instance="decode")
    first.request(0, 0, 55, queue=(0, 0), out=2)
    first.step(0, 10, prefill(0, 10))
    first.child(0, "kv_transfer", 10, 40, **{"tracekit.transfer.to_instance": "decode"})
    second.roots = first.roots
    second.child(0, "queue", 40, 45)
    second.step(45, 55, decode(0))
    trace = tracekit.open(second.write(first.write(tmp_path / "pools.jsonl")))
    assert phases_ms(trace, "r0") == {"prefill": 10, "kv_transfer": 30, "queue": 5, "decode": 10}


def test_instances_and_windows_are_kept_apart(tmp_path):
    path = one_stall(instance="b").write(one_stall(instance="a").write(tmp_path / "two.jsonl"))
    trace = tracekit.open(path)
    assert (trace.blame().interference_ns / MS).round().tolist() == [90, 90]
    assert trace.select(instance="b").requests().instance.tolist() == ["b", "b"]
    assert trace.select(instance="b").select(since_s=0.02).requests().request_id.tolist() == ["r1"]
    assert len(trace.requests()) == 4
    with pytest.raises(tracekit.TracekitError, match="holds no request"):
        trace.select(since_s=5)
