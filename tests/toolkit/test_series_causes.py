"""Causes from metrics and logs, on simulated fleets whose faults are known."""

import numpy as np
import pytest

import tracekit
from tests.support.fleets import Fleet, Sent, at_s, traffic
from tests.support.monitored import EPOCH_S, before_and_after, end_s, monitored, write_pages, write_scrapes


def diagnosis_of(path, **options):
    return tracekit.open(path).diagnose(**options)


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def views(folder, engines):
    logs = write_pages(folder / "logs", {f"{one.name}.log": one.log(end_s(engines)) for one in engines})
    return write_scrapes(folder / "scrapes.prom", engines), logs


@pytest.fixture(scope="module")
def crowded():
    """Four slots serve 11 requests a second. From 60 to 90 s, 18 arrive."""
    return Fleet(slots=4).run(traffic(4, 150) + traffic(14, 90, since_s=60, seed=1))


@pytest.fixture(scope="module")
def calm():
    return Fleet().run(traffic(12, 90))


def test_a_healthy_engine_has_no_finding_and_is_not_declared_sound(calm, tmp_path):
    (engine,) = engines = monitored(calm)
    for path in (*views(tmp_path, engines), before_and_after(tmp_path / "two", engine)):
        diagnosis = diagnosis_of(path)
        assert causes(diagnosis) == []
        assert "cannot rule them all out" in diagnosis.verdict
        assert diagnosis.cannot_tell[-1].startswith("The one step that would tell more")


def test_a_slot_limit_is_named_with_its_flag_and_its_time(crowded, tmp_path):
    true_s = sum(one.admitted_ms - one.at_ms for one in crowded.sent[0]) / 1000
    for path, source in zip(views(tmp_path, monitored(crowded)), ("metrics", "log"), strict=True):
        diagnosis = diagnosis_of(path)
        (finding,) = diagnosis.findings
        assert (finding.cause, diagnosis.metrics["source"], finding.instances) == ("queueing", source, ["node-0"])
        assert ("--max-num-seqs is 4" if source == "log" else "never more than 4 ran") in finding.summary
        assert "--max-num-seqs" in finding.advice
        assert finding.cost_ns / 1e9 == pytest.approx(true_s, rel=0.1)
        assert 55 <= at_s(finding.start_ns) <= 70
        assert finding.settings is None


def test_the_same_queue_with_a_full_pool_is_kv_pressure(crowded, tmp_path):
    for path in views(tmp_path, monitored(crowded, kv_slots=4)):
        (finding,) = diagnosis_of(path).findings
        assert finding.cause == "kv_pressure"
        assert "--gpu-memory-utilization" in finding.advice


def test_two_pages_tell_slots_from_kv_only_when_the_counters_can(tmp_path):
    overload = Fleet(slots=8).run([Sent(0, output=200) for _ in range(64)])
    (engine,) = monitored(overload)
    (finding,) = diagnosis_of(before_and_after(tmp_path / "slots", engine)).findings
    assert "for a free slot" in finding.summary
    assert "seems to be 8 or a little less" in finding.advice
    assert (finding.start_ns, finding.end_ns) == (None, None)

    engine.requests[-3:] = [one._replace(preemptions_s=[1.0]) for one in engine.requests[-3:]]
    engine.__post_init__()
    (finding,) = diagnosis_of(before_and_after(tmp_path / "kv", engine)).findings
    assert (finding.cause, finding.evidence[0].text) == (
        "kv_pressure",
        "The engine counted 3 preemptions for 64 requests.",
    )

    (engine,) = monitored(Fleet(slots=8).run([Sent(0, output=200) for _ in range(14)]))
    (finding,) = diagnosis_of(before_and_after(tmp_path / "doubt", engine)).findings
    assert "too few to tell" in finding.summary


def test_one_page_from_an_incident_is_not_drowned_by_its_long_counters(tmp_path):
    fleet = Fleet(slots=4).run(traffic(3, 600) + [Sent(590_000) for _ in range(20)])
    (tmp_path / "now.prom").write_text(monitored(fleet, kv_slots=4)[0].page(590.2))
    diagnosis = diagnosis_of(tmp_path / "now.prom")
    assert causes(diagnosis) == ["kv_pressure"]
    assert any("since the server started" in limit for limit in diagnosis.cannot_tell)


def test_waiting_with_room_is_held_back_only_if_the_engine_says_so(tmp_path):
    (engine,) = monitored(Fleet().run(traffic(6, 60, held_ms=1500)))
    assert causes(diagnosis_of(write_scrapes(tmp_path / "told.prom", [engine]))) == ["held_back"]
    engine.steps = [step._replace(deferred=0) for step in engine.steps]
    (finding,) = diagnosis_of(write_scrapes(tmp_path / "untold.prom", [engine])).findings
    assert "not for a fixed number of slots or a full KV pool" in finding.summary


def test_a_replica_that_is_sent_too_much_is_named(tmp_path):
    sent = traffic(14, 60, replica=2) + traffic(3, 60, seed=1, replica=0) + traffic(3, 60, seed=2, replica=1)
    for path in views(tmp_path, monitored(Fleet(replicas=3, slots=4).run(sent))):
        trace = tracekit.open(path)
        (finding,) = trace.diagnose().findings
        assert (finding.cause, finding.instances) == ("uneven_routing", ["node-2"])
        assert causes(trace.select(instance="node-2").diagnose()) == ["uneven_routing"]
        assert causes(trace.select(instance=["node-0", "node-1"]).diagnose()) == []


def test_a_fleet_that_is_evenly_overloaded_is_not_blamed_on_its_router(tmp_path):
    engines = monitored(Fleet(replicas=2, slots=4).run(traffic(28, 40)))
    assert causes(diagnosis_of(write_scrapes(tmp_path / "even.prom", engines))) == ["queueing"]


def wavy(per_s, until_s):
    return traffic(per_s, until_s) + [
        one for at in range(0, until_s, 20) for one in traffic(per_s, at + 10, at, seed=at)
    ]


def test_a_slow_replica_and_a_slow_period_take_the_queue_that_they_cause(tmp_path):
    slow = Fleet(replicas=3, slots=8, step_ms=lambda replica, _s, _batch, ms: ms * (2.2 if replica == 1 else 1))
    diagnosis = diagnosis_of(write_scrapes(tmp_path / "replica.prom", monitored(slow.run(wavy(15, 60)))))
    assert [(one.cause, one.instances) for one in diagnosis.findings] == [("slow_instance", ["node-1"])]
    assert diagnosis.instances[0]["pace"] == pytest.approx(2.2, rel=0.15)

    throttled = Fleet(slots=8, step_ms=lambda _replica, s, _batch, ms: ms * (3 if 100 <= s < 130 else 1))
    trace = tracekit.open(write_scrapes(tmp_path / "period.prom", monitored(throttled.run(wavy(5, 200)))))
    (incident,) = trace.incidents().to_dict("records")
    assert incident["cause"] == "slow_period"
    assert (at_s(incident["start_ns"]), at_s(incident["end_ns"])) == pytest.approx((100, 132), abs=8)
    assert causes(trace.select(until=EPOCH_S + 90).diagnose()) == []


def test_a_load_test_that_saturates_the_engine_is_no_slow_period(tmp_path):
    """Past saturation, each doubling of the clients doubles the gaps at the same tokens a second."""
    fleet = Fleet(slots=600, step_ms=lambda _replica, _s, batch, _ms: 2 + batch)
    waves = [(0, 64, 600), (41, 128, 300), (81, 256, 150)]
    sent = [Sent(1000 * s, prompt=10, output=output) for s, clients, output in waves for _ in range(clients)]
    assert causes(diagnosis_of(write_scrapes(tmp_path / "sweep.prom", monitored(fleet.run(sent))))) == []


def test_stalls_are_put_down_to_prompts_only_if_steps_were_large_enough(tmp_path):
    sent = traffic(10, 60, output=100) + [Sent(1000 * s, prompt=40_000) for s in range(5, 60, 8)]
    (engine,) = monitored(Fleet(slots=64).run(sent))
    assert causes(diagnosis_of(before_and_after(tmp_path / "prompts", engine))) == ["prefill_interference"]

    moments_s = list(range(5, 60, 8))

    def pausing(_replica, s, _batch, ms):
        return ms + 800 if moments_s and s >= moments_s[0] and moments_s.pop(0) else ms

    (engine,) = monitored(Fleet(slots=64, step_ms=pausing).run(traffic(10, 60, output=100)))
    assert causes(diagnosis_of(before_and_after(tmp_path / "pauses", engine)))[0] == "unknown"


def test_an_engine_that_stands_still_is_reported(tmp_path):
    hangs = [30_000]
    fleet = Fleet(step_ms=lambda _replica, s, _batch, ms: hangs.pop() if hangs and s > 40 else ms)
    (engine,) = monitored(fleet.run(traffic(10, 100)))
    (finding, *_) = diagnosis_of(write_scrapes(tmp_path / "hang.prom", [engine])).findings
    assert (finding.cause, "made no token for 25.0 s" in finding.summary) == ("unknown", True)


def test_the_cache_is_a_finding_only_against_a_better_rate(tmp_path):
    def prompts(since_s, until_s, cached):
        return traffic(4, until_s, since_s, prompt=8000, output=10, cached=cached)

    fallen = write_scrapes(tmp_path / "fallen.prom", monitored(Fleet().run(prompts(0, 60, 7900) + prompts(60, 120, 0))))
    finding = diagnosis_of(fallen).findings[0]
    assert (finding.cause, at_s(finding.start_ns)) == ("prefix_cache_miss", pytest.approx(60, abs=5))

    on, off = (monitored(Fleet().run(prompts(0, 30, cached)))[0] for cached in (7900, 0))
    pages = {"1": off.page(0), "2": off.page(40)}
    off = write_pages(tmp_path / "off", {name: page.replace('"True"', '"False"') for name, page in pages.items()})
    alone = diagnosis_of(off)
    assert "prefix_cache_miss" not in causes(alone)
    assert alone.verdict.startswith("Prefix caching is off")
    finding = diagnosis_of(off, baseline=tracekit.open(before_and_after(tmp_path / "on", on))).findings[0]
    assert (finding.cause, finding.advice) == ("prefix_cache_miss", "Use --enable-prefix-caching.")


def test_ranges_hold_the_true_percentiles_and_targets_count_only_what_is_sure(crowded, tmp_path):
    ttfts_ms = np.array([one.tokens_ms[0] - one.at_ms for one in crowded.sent[0]])
    diagnosis = diagnosis_of(before_and_after(tmp_path, monitored(crowded)[0]), slo_ttft_ms=3000)
    for name, (low, high) in diagnosis.metrics["ranges"]["ttft_ms"].items():
        assert low <= np.percentile(ttfts_ms, int(name[1:])) <= high
        assert low <= diagnosis.metrics["ttft_ms"][name] <= high
    counts = [diagnosis.targets[name] for name in ("met", "undecided", "violated")]
    assert counts == np.histogram(ttfts_ms, [0, 2500, 5000, np.inf])[0].tolist()
    assert all(counts)


def test_own_work_is_a_cause_only_against_a_target(tmp_path):
    fleet = Fleet().run([Sent(2000 * n, prompt=30_000, output=50) for n in range(20)])
    pages = before_and_after(tmp_path, monitored(fleet)[0])
    assert causes(diagnosis_of(pages)) == causes(diagnosis_of(pages, slo_ttft_ms=900, slo_tpot_ms=20)) == []
    assert causes(diagnosis_of(pages, slo_ttft_ms=300)) == ["long_prompts"]
    assert causes(diagnosis_of(pages, slo_tpot_ms=5)) == ["slow_decode"]


@pytest.mark.parametrize(
    ("path", "first", "never", "words"),
    [
        ("metrics/slots32", "queueing", "kv_pressure", "--max-num-seqs, which seems to be 32"),
        ("metrics/clients192", "kv_pressure", "queueing", "47 preemptions for 776 requests"),
        ("metrics/clients128", None, "kv_pressure", ""),
        ("metrics/cache-on", None, "prefix_cache_miss", "The cache supplied 85%"),
        ("metrics/cache-off", None, "kv_pressure", "Prefix caching is off"),
        ("logs/vllm-slots32.log", "queueing", "kv_pressure", "--max-num-seqs is 32"),
        ("logs/sglang.log", None, "queueing", "No cause shows"),
        ("logs/llamacpp.log", None, "queueing", "No cause shows"),
    ],
)
def test_recordings_from_real_gpus(shared_data, cli, path, first, never, words):
    found = [finding["cause"] for finding in cli("diagnose", shared_data / "gpu" / path, "--json").json["findings"]]
    assert never not in found
    assert first is None or found[0] == first
    assert words in cli("diagnose", shared_data / "gpu" / path).words


def test_the_reading_after_a_break_in_scraping_does_not_stand_for_the_break(tmp_path):
    fleet = Fleet(slots=4).run(traffic(3, 900) + [Sent(799_900) for _ in range(12)])
    (engine,), path = monitored(fleet), tmp_path / "twice.prom"
    path.write_text("".join(engine.page(at_s, is_stamped=True) for at_s in (*range(30), *range(800, 830))))
    assert tracekit.open(path).sql("SELECT max(waiting) FROM series").values.item() >= 8
    assert causes(diagnosis_of(path)) == []


def test_steps_that_grow_only_past_some_batch_size_are_no_slow_period(tmp_path):
    fleet = Fleet(slots=300, step_ms=lambda _replica, _s, batch, _ms: max(20, batch / 2))
    waves = [(0, 20, 500), (10.5, 40, 1500), (41, 100, 500), (67, 200, 300)]
    sent = [Sent(1000 * s, prompt=10, output=output) for s, clients, output in waves for _ in range(clients)]
    assert causes(diagnosis_of(write_scrapes(tmp_path / "knee.prom", monitored(fleet.run(sent)), 2))) == []
