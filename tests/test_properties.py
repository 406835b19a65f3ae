"""Random workloads on random settings, from the scheduler through spans to the ledger."""

import random
from collections import Counter

import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.records import Departure
from tests.support.slow_ledger import slow_ledgers
from tracekit.workloads.request import Part, Request

LEDGER_SEEDS = range(30)


def random_case(seed, **options):
    rng = random.Random(seed)
    settings = {
        "policy": rng.choice(["decode_first", "prefill_first", "static"]),
        "token_budget": rng.choice([3, 8, 40]),
        "max_seqs": rng.choice([1, 4, 16]),
        "block_size": 4,
        "num_blocks": rng.choice([8, 12, 60]),
        "chunked_prefill": rng.random() < 0.8,
        "prefix_caching": rng.random() < 0.7,
    }
    if seed % 5 == 1:
        # A slow prefill beside growing streams, so that some prompts are evicted half-way.
        settings |= {"policy": "decode_first", "token_budget": 4, "max_seqs": 4, "chunked_prefill": True}
        settings |= {"num_blocks": 12}
    limits = make_limits(**settings)
    workload = []
    for arrival_ns in sorted(rng.randrange(10**9) for _ in range(25)):
        parts = (Part(rng.choice("ab"), 9),) if rng.random() < 0.5 else ()
        workload.append(
            Request(
                arrival_ns=arrival_ns,
                parts=parts,
                input_tokens=9 * len(parts) + rng.choice([1, 3, 12, 22]),
                output_tokens=rng.choice([1, 2, 9, 20]),
                cache_salt=rng.choice([None, None, "salted"]),
            )
        )
    chances = {"abort_chance": rng.choice([0, 0.05]), "pause_chance": rng.choice([0, 0.05])}
    return Simulation(limits, seed=seed, pause_steps=2, **chances, **options), workload


@pytest.mark.parametrize("seed", range(300))
def test_blocks_and_budget_are_accounted_for_and_every_request_ends(seed):
    written = {}

    def check_step(sim):
        limits, scheduler = sim.limits, sim.scheduler
        held = Counter(block for seq in scheduler.running for block in seq.block_table)
        assert [scheduler.kv.pool.ref_count(b) for b in range(limits.num_blocks)] == [
            held[b] for b in range(limits.num_blocks)
        ]
        assert scheduler.kv.pool.num_free == limits.num_blocks - len(held)
        assert not any(seq.block_table for seq in scheduler.waiting)
        assert 0 < sum(member.new_tokens for member in sim.members) <= limits.token_budget
        assert len(scheduler.running) <= limits.max_seqs
        # Every slot that attention would read holds the KV of exactly this prefix, under this salt.
        slots = [
            (position >= m.context_tokens, (m.seq.block_table[position // 4], position % 4), m.seq, position)
            for m in sim.members
            for position in range(m.context_tokens + m.new_tokens)
        ]
        written.update({slot: (seq.cache_salt, seq.token_ids[: at + 1]) for new, slot, seq, at in slots if new})
        assert all(written[slot] == (seq.cache_salt, seq.token_ids[: at + 1]) for _, slot, seq, at in slots)

    simulation, workload = random_case(seed, after_step=check_step, max_steps=20_000)
    simulation.run(workload)
    departures = [record for record in simulation.records if isinstance(record, Departure)]
    assert sorted(departure.key for departure in departures) == list(range(len(workload)))
    assert all(len(d.output) == workload[d.key].output_tokens for d in departures if d.status == "ok")
    assert simulation.scheduler.kv.pool.num_used == 0


def ledger_case(seed):
    """Every third run is cut short, as if the engine had been killed."""
    simulation, workload = random_case(seed, max_steps=40 if seed % 3 == 0 else None)
    return simulation.run(workload)


def test_the_ledger_cases_include_the_awkward_ones():
    seen = Counter()
    for simulation in map(ledger_case, LEDGER_SEEDS):
        has_token = set()
        for step in simulation.steps:
            seen["preempted before a token"] += any(p.key not in has_token for p in step.preemptions)
            has_token.update(key for key, out in zip(step.keys, step.output_tokens, strict=True) if out)
        departures = [record for record in simulation.records if isinstance(record, Departure)]
        seen.update(departure.status for departure in departures)
        seen["one token"] += any(d.status == "ok" and len(d.output) == 1 for d in departures)
        seen["unfinished"] += len(simulation.scheduler.running) + len(simulation.scheduler.waiting)
    assert set(+seen) == {"ok", "aborted", "refused", "unfinished", "one token", "preempted before a token"}


@pytest.mark.parametrize("seed", LEDGER_SEEDS)
def test_every_ledger_is_non_negative_sums_exactly_and_equals_the_slow_one(seed, tmp_path, cli):
    simulation = ledger_case(seed)
    path = simulation.write(tmp_path / "trace.jsonl", detail="full" if seed % 2 else "steps")
    expected = slow_ledgers(simulation.records)
    for request in cli("requests", path, "--json").json:
        phases = Counter(request["phases_ns"])
        assert min(phases.values()) >= 0
        assert phases.total() == request["e2e_ns"]
        assert sum(request["queue_reasons_ns"].values()) == phases["queue"]
        assert request["ttft_ns"] in (None, sum(request["before_first_token_ns"].values()))
        key = int(request["request_id"].removeprefix("req-"))
        assert (request["status"] == "unfinished") == (key not in expected)
        phases["own_prefill"] = phases.pop("prefill") + phases.pop("prefill_wait")
        phases["stream"] = phases.pop("decode") + phases.pop("interference")
        assert key not in expected or +phases == expected[key]


@pytest.mark.parametrize("seed", LEDGER_SEEDS)
def test_no_nanosecond_is_charged_to_two_causes(seed, tmp_path):
    trace = tracekit.open(ledger_case(seed).write(tmp_path / "trace.jsonl"))
    overcharged = trace.sql("""
        FROM (SELECT request_no, stage, sum(excess_ns + ordinary_ns) AS delay_ns FROM _engine_delays GROUP BY ALL)
        LEFT JOIN (SELECT request_no, stage, sum(ns) AS ns FROM ledger GROUP BY ALL) USING (request_no, stage)
        WHERE delay_ns > coalesce(ns, 0)
    """)
    assert overcharged.empty
    diagnosis = trace.diagnose(slo_ttft_ms=5, slo_tpot_ms=11, slo_itl_ms=12)
    assert 0 < sum(finding.cost_ns for finding in diagnosis.findings) <= trace.requests().e2e_ns.sum()


def test_both_details_give_the_same_answer(tmp_path):
    simulation = ledger_case(1)
    full, steps = (tracekit.open(simulation.write(tmp_path / f"{d}.jsonl", detail=d)) for d in ("full", "steps"))
    random_ids = ["instance", "trace_id", "span_id"]
    assert len(full.sql("FROM spans")) > len(steps.sql("FROM spans"))
    assert full.requests().drop(columns=random_ids).equals(steps.requests().drop(columns=random_ids))
    assert full.blame().interference_ns.tolist() == steps.blame().interference_ns.tolist()
    assert full.diagnose().verdict == steps.diagnose().verdict
