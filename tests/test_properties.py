"""Random workloads on random settings, from the scheduler through spans to the ledger."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.records import Departure
from tests.support.slow_ledger import slow_ledgers, slow_token_times
from tests.support.thorough import only_some
from tracekit.formats.workloads.request import Part, Request
from tracekit.ledger.build import require_delays
from tracekit.ledger.delays import Delay
from tracekit.store.database import rows, value
from tracekit.trace import connection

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


@pytest.fixture(scope="module", params=[*LEDGER_SEEDS[:5], *only_some(LEDGER_SEEDS[5:], 25)])
def case(request, tmp_path_factory):
    simulation, path = ledger_case(request.param), tmp_path_factory.mktemp("case") / "trace.jsonl"
    with tracekit.open(simulation.write(path, detail="full" if request.param % 2 else "steps")) as trace:
        yield SimpleNamespace(trace=trace, simulation=simulation, rng=random.Random(request.param))


def key_of(request_id):
    return int(request_id.removeprefix("req-"))


def test_every_ledger_is_non_negative_sums_exactly_and_equals_the_slow_one(case):
    (prices,) = case.trace.sql("FROM cost_models").itertuples()
    alone_ns = dict(connection(case.trace).sql("SELECT step_id, base_ns FROM _steps").fetchall())
    expected = slow_ledgers(case.simulation.records, prices, alone_ns)
    for request in rows(connection(case.trace), "FROM _request_reports"):
        phases, key = request["phases_ns"], key_of(request["request_id"])
        assert min(phases.values()) >= 0
        assert sum(phases.values()) == request["e2e_ns"]
        assert sum(request["queue_reasons_ns"].values()) == phases["queue"]
        assert request["ttft_ns"] in (None, sum(request["before_first_token_ns"].values()))
        assert (request["status"] == "unfinished") == (key not in expected)
        for phase in phases if key in expected else ():
            # A step's split is rounded to whole nanoseconds. Nothing else is.
            rounding_ns = 50 if phase in ("prefill", "prefill_wait", "decode", "interference") else 0
            assert phases[phase] == pytest.approx(expected[key][phase], abs=rounding_ns, rel=0), phase


def test_stretches_give_back_every_member_token_and_gap(case):
    db, steps = connection(case.trace), case.simulation.steps
    members = "SELECT step_id, request_id, kind, new_tokens, context_tokens FROM members JOIN steps USING (step_no)"
    assert sorted(db.execute(f"{members} JOIN requests USING (request_no)").fetchall()) == sorted(
        (step.step_id, f"req-{key}", *work)
        for step in steps
        for key, *work in zip(step.keys, step.kinds, step.new_tokens, step.context_tokens, strict=True)
    )
    times = slow_token_times(case.simulation.records)
    query = "SELECT request_id, any_value(worst_gap_ns), list(time_ns ORDER BY token_no) FROM requests JOIN tokens"
    for request_id, worst_gap_ns, times_ns in db.execute(f"{query} USING (request_no) GROUP BY ALL").fetchall():
        assert times_ns == times[key_of(request_id)]
        assert worst_gap_ns == max(np.diff(times_ns), default=None)
    gaps_ms = np.concatenate([np.diff(own) for own in times.values()]) / 1e6
    assert list(value(db, "SELECT itl_ms FROM metrics").values()) == pytest.approx(np.percentile(gaps_ms, [50, 90, 99]))


def test_blame_equals_the_stalls_that_it_sums(case):
    blamed = case.trace.sql("SELECT request_no, victims, interference_ns FROM blame WHERE victims > 0 ORDER BY 1")
    stalled = case.trace.sql("SELECT culprit_no, count(DISTINCT victim_no), sum(ns) FROM stalls GROUP BY 1 ORDER BY 1")
    assert blamed.to_numpy(float) == pytest.approx(stalled.to_numpy(float), abs=0.5, rel=1e-5)


def test_no_nanosecond_is_charged_to_two_causes_and_long_gaps_are_all_counted(case):
    itl_ms = case.rng.uniform(10, 13)
    diagnosis = case.trace.diagnose(slo_ttft_ms=5, slo_tpot_ms=11, slo_itl_ms=itl_ms, test_advice=False)
    assert 0 < sum(finding.cost_ns for finding in diagnosis.findings) <= case.trace.requests().e2e_ns.sum()
    overcharged = case.trace.sql("""
        FROM (SELECT request_no, stage, sum(excess_ns + ordinary_ns) AS delay_ns FROM _delays GROUP BY ALL)
        LEFT JOIN (SELECT request_no, stage, sum(ns) AS ns FROM ledger GROUP BY ALL) USING (request_no, stage)
        WHERE delay_ns > coalesce(ns, 0)
    """)
    assert overcharged.empty
    assert set(case.trace.sql("FROM _charges").delay) <= set(Delay)
    query = """
        SELECT any_value(itl_over_ns) AS fast_ns, sum(greatest(gap_ns - ?, 0)) AS slow_ns
        FROM _overshoots JOIN tokens USING (request_no) JOIN requests USING (request_no)
        WHERE status = 'ok' GROUP BY request_no
    """
    over = case.trace.sql(query, [itl_ms * 1e6])
    assert list(over.fast_ns) == pytest.approx(list(over.slow_ns), abs=1)


def test_a_request_has_the_same_ledger_blame_and_delays_in_any_selection(case):
    arrivals_s = (case.trace.requests().start_ns - case.trace.requests().start_ns[0]) / 1e9
    since_s, until_s = sorted(case.rng.sample(list(arrivals_s), 2))
    part = case.trace.select(since_s=since_s - 1e-6, until_s=until_s + 1e-6)
    chosen = list(part.requests().request_no)
    for table in ("requests", "ledger", "queue_reasons", "tokens", "blame", "preemptions", "arrival_load", "_delays"):
        columns = "* EXCLUDE load" if table == "arrival_load" else "*"
        query = f"SELECT {columns} FROM {table} WHERE list_contains(?, request_no) ORDER BY ALL"
        narrow, whole = (
            rows(require_delays(connection(one)), query, list(map(int, chosen))) for one in (part, case.trace)
        )
        assert narrow == whole, table


def test_both_details_give_the_same_answer(tmp_path):
    simulation = ledger_case(1)
    full, steps = (tracekit.open(simulation.write(tmp_path / f"{d}.jsonl", detail=d)) for d in ("full", "steps"))
    random_ids = ["instance", "trace_id", "span_id"]
    assert len(full.sql("FROM spans")) > len(steps.sql("FROM spans"))
    assert full.requests().drop(columns=random_ids).equals(steps.requests().drop(columns=random_ids))
    assert full.blame().interference_ns.tolist() == steps.blame().interference_ns.tolist()
    assert full.diagnose().verdict == steps.diagnose().verdict
