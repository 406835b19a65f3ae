"""Predictions from one simulated run, against the simulation really run with the change."""

import math
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest

import tracekit
from benchmarks.simulation import EPOCH_NS, Costs, Simulation, make_limits
from tests.support import other_engines
from tests.support.paper import attributes_of, copy_without, one_stall
from tests.support.thorough import only_some
from tests.support.walks import open_view
from tests.toolkit.conftest import check_named
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic
from tracekit.formats.workloads.request import Request
from tracekit.model.step_cost import Shape
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.typical import most_typical
from tracekit.trace import predictor

COSTS = Costs(step_ns=10e6, tokens_per_step=40, noise=0.01)
FACTS = {"tracekit.model.kv_bytes_per_token": 100_000, "tracekit.model.weight_bytes": 2**30}


def record(folder, name, rate=1, options=(), costs=COSTS, **changes):
    scenario = SCENARIOS[name](Traffic(COSTS.calibration(), seed=1))
    workload = [replace(request, arrival_ns=round(request.arrival_ns / rate)) for request in scenario.workload]
    simulation = Simulation(make_limits(**scenario.settings | changes), costs, **dict(options)).run(workload)
    return simulation.write(folder / f"{len(list(folder.iterdir()))}.jsonl", facts=FACTS)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A scenario's file, made once."""
    return cache(partial(record, tmp_path_factory.mktemp("recorded")))


@pytest.fixture(scope="module")
def opened(recorded):
    return cache(lambda name: tracekit.open(recorded(name)))


@pytest.fixture(scope="module")
def stalled(recorded):
    return recorded("prefill_interference")


@pytest.fixture(scope="module")
def trace(opened):
    return opened("prefill_interference")


def headlines(metrics):
    return {name: figure(metrics, name) for name in HEADLINES}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("prefill_interference", {"chunked_prefill": True, "token_budget": 96}),
        ("queueing", {"max_seqs": 8}),
        ("kv_pressure", {"num_blocks": 40}),
        ("queueing", {"policy": "static"}),
        ("agent", {"prefix_caching": False}),
        ("cache_eviction", {"num_blocks": 500}),
        ("queueing", {"rate": 0.5}),
    ],
    ids=str,
)
def test_a_change_is_predicted(name, changes, opened, tmp_path):
    prediction = opened(name).whatif(**changes)
    real = tracekit.open(record(tmp_path, name, **changes)).diagnose(test_advice=False).metrics
    assert max(map(abs, prediction.replay_error.values())) < 0.1
    assert headlines(prediction.metrics) == pytest.approx(headlines(real), rel=0.15)
    for name, span in prediction.ranges.items():
        assert span["low"] * 0.97 <= figure(real, name) <= span["high"] * 1.03, name
        assert (span["direction"] == "unclear") == (span["low"] <= figure(prediction.measured, name) <= span["high"])
    assert headlines(prediction.metrics) != pytest.approx(headlines(prediction.measured), rel=0.2)


@pytest.mark.parametrize(
    "settings", [{"rate": 2, "replicas": 2}, {"disaggregate": True, "link_gbit_per_s": 1}], ids=str
)
def test_a_prediction_is_an_ordinary_trace_that_is_marked_wherever_it_is_shown(settings, stalled, trace, cli, tmp_path):
    out, flags = tmp_path / "p.jsonl", [word for pair in settings.items() for word in ("--set", "{}={}".format(*pair))]
    printed = cli("whatif", stalled, *flags, "--out", out, "--json").json
    predicted = tracekit.open(out)
    walk = predicted.walk()
    diagnosis, requests = walk.diagnosis, predicted.requests()
    assert headlines(diagnosis.metrics) == pytest.approx(headlines(printed["metrics"]))
    assert (diagnosis.problems, requests.unexplained_ns.sum(), printed["devices"]) == ([], 0, 2)
    assert list(requests.loc[:, "frontend_ns":].sum(axis=1)) == list(requests.e2e_ns)
    assert diagnosis.findings[0].cause == ("kv_transfer" if "disaggregate" in settings else "prefill_interference")
    assert {evidence.basis for evidence in diagnosis.findings[0].evidence} == {"estimated"}
    shown = [
        diagnosis.verdict,
        predicted.story("chat-0"),
        repr(predicted),
        trace.compare(predicted).verdict,
    ]
    shown += [open_view(walk, "streams").words, cli("blame", out).err]
    assert [text for text in shown if "predicted" not in text.lower()] == []


def test_it_warns_of_what_it_extrapolates_and_of_what_it_assumes(trace):
    assert trace.whatif(max_seqs=32).warnings == []
    assert "larger batches than" in " ".join(trace.whatif(rate=20, repeat=5).warnings)
    assert "fewer prompt tokens" in " ".join(trace.whatif(chunked_prefill=True, token_budget=12).warnings)
    assert trace.whatif(num_blocks=30).warnings[0].startswith("2 requests would be refused")
    assert trace.whatif(token_budget=64).metrics == trace.whatif(token_budget=64, chunked_prefill=True).metrics
    assert [point.is_on_frontier for point in trace.sweep(num_blocks=[2, 30, 999]).points] == [False, False, True]
    assert "taken to carry 100 Gbit/s" in " ".join(trace.whatif(disaggregate=True).warnings)


def test_a_window_is_replayed_with_the_load_that_it_met(opened):
    prediction = opened("queueing").select(since_s=0.3).whatif()
    assert prediction.metrics["requests"] == prediction.measured["requests"] < len(opened("queueing").requests())
    assert max(map(abs, prediction.replay_error.values())) < 0.1


@pytest.mark.parametrize(("device", "warns"), [("cpu, 2 threads", True), ("NVIDIA H100", False)])
def test_more_workers_on_one_cpu_get_a_warning(device, warns, tmp_path, monkeypatch):
    monkeypatch.setitem(FACTS, "tracekit.device.name", device)
    trace = tracekit.open(record(tmp_path, "chat"))
    assert ("slow each other" in " ".join(trace.whatif(replicas=2).warnings)) == warns
    assert trace.whatif().warnings == []


@pytest.mark.parametrize(
    ("ttfts_ms", "output_tokens", "chosen", "replays"),
    [
        ([130, 80, 95, 150, 100, 70, 110, 90, 105], 100, 4, 9),
        ([130, 80, 95, 150], 10_000, 2, 3),
        ([130, 80], 40_000, 0, 1),
        ([100, 100, 50], 100, 0, 2),
    ],
    ids=["short", "longer", "long", "no noise"],
)
def test_the_most_typical_replay_is_chosen(ttfts_ms, output_tokens, chosen, replays):
    others = dict.fromkeys(["itl_ms", "worst_gap_ms", "e2e_ms", "output_tokens_per_s"])
    seeds = []

    def replay(seed):
        seeds.append(seed)
        return SimpleNamespace(
            seed=seed, output_tokens=output_tokens, metrics={"ttft_ms": {"p50": ttfts_ms[seed]}} | others
        )

    assert (most_typical(replay).seed, len(seeds)) == (chosen, replays)


def test_the_replay_that_is_saved_is_the_one_that_was_reported(tmp_path):
    trace = tracekit.open(record(tmp_path, "chat", costs=replace(COSTS, noise=0.3)))
    assert predictor(trace).replay({"rate": 2}).seed != 0
    prediction = trace.whatif(rate=2)
    saved = tracekit.open(prediction.save(tmp_path / "predicted.jsonl")).diagnose(test_advice=False)
    assert headlines(saved.metrics) == pytest.approx(headlines(prediction.metrics))


def test_recorded_pauses_come_again(tmp_path):
    prediction = tracekit.open(record(tmp_path, "chat", options={"pause_chance": 0.02})).whatif()
    assert prediction.metrics["itl_ms"]["p99"] == pytest.approx(prediction.measured["itl_ms"]["p99"], rel=0.2)
    assert prediction.metrics["itl_ms"]["p99"] > 150


class Roofline(Costs):
    """Up to 32 tokens cost no more than one."""

    def total_ns(self, members):
        return self.step_ns * (0.1 + max(sum(member.new_tokens for member in members) / 32, 1))


@pytest.mark.parametrize(("token_budget", "step_ms"), [(16, 11), (64, 21)])
def test_tokens_that_hide_behind_reading_the_weights_are_free(token_budget, step_ms, tmp_path):
    trace = tracekit.open(record(tmp_path, "prefill_interference", costs=Roofline()))
    assert trace.whatif(token_budget=token_budget).metrics["itl_ms"]["p90"] == pytest.approx(step_ms, rel=0.06)


class Tiled(Costs):
    def total_ns(self, members):
        return self.step_ns * math.ceil(sum(member.new_tokens for member in members) / 32) ** 1.2


def test_a_bend_among_short_prompts_is_not_taken_for_the_cost_of_attention(tmp_path):
    workload = [Request(arrival_ns=n * 10**9, input_tokens=20 + 4 * n, output_tokens=3) for n in range(25)]
    trace = tracekit.open(Simulation(make_limits(), Tiled()).run(workload).write(tmp_path / "t.jsonl"))
    step_times = predictor(trace).incident.deployments[0].step_times
    early, late = (step_times.duration_ns(Shape(0, 0, 1, 64, 64 * context), 1e12, 0.5) for context in (32, 2000))
    assert late == early


class WithHead(Costs):
    """The head is half as large as the layers."""

    def total_ns(self, members):
        return self.step_ns * (1 + sum(member.new_tokens + 0.5 for member in members) / 10)


@pytest.mark.parametrize(("layer_parameters", "batch_ms"), [(200, 34), (0, 26.5), ("many", 26.5)])
def test_a_batch_never_recorded_pays_for_the_head_if_its_size_is_known(layer_parameters, batch_ms, tmp_path):
    workload = [Request(arrival_ns=n * 10**9, input_tokens=20 + 4 * n, output_tokens=3) for n in range(25)]
    facts = {"tracekit.model.layer_parameters": layer_parameters, "tracekit.model.head_parameters": 100}
    path = Simulation(make_limits(), WithHead(noise=0)).run(workload).write(tmp_path / "t.jsonl", facts=facts)
    step_times = predictor(tracekit.open(path)).incident.deployments[0].step_times
    assert step_times.duration_ns(Shape(16, 0, 0, 0, 0), 1e12, 0.5) == pytest.approx(batch_ms * 1e6, rel=0.03)


@pytest.mark.parametrize(("rate", "repeat"), [pytest.param(1, 1, marks=pytest.mark.thorough), (0.5, 2)])
def test_a_slow_spell_comes_again_at_its_place_in_the_load(rate, repeat, tmp_path):
    def slow_down(simulation):
        if 0.6e9 < simulation.now_ns - EPOCH_NS < 1.4e9:
            simulation.slow_steps[simulation.num_steps + 1] = 1.5

    trace = tracekit.open(record(tmp_path, "chat", options={"after_step": slow_down}))
    period_ns = predictor(trace).incident.period_ns
    predicted = tracekit.open(trace.whatif(rate=rate, repeat=repeat).save(tmp_path / "p.jsonl"))
    steps = predicted.sql("SELECT start_ns, end_ns FROM steps WHERE prompt_tokens = 0")
    place_ns, length_ns = (steps.start_ns - EPOCH_NS) * rate, steps.end_ns - steps.start_ns
    for lap_ns in range(0, repeat * period_ns, period_ns):
        usual, slow = (length_ns[(place_ns - lap_ns).between(ns, ns + 0.3e9)].median() for ns in (0.1e9, 0.85e9))
        assert slow / usual == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("changes", only_some([{"policy": "prefill_first"}, {"max_seqs": 2}]), ids=str)
def test_a_device_that_slows_for_good_stays_slow_and_its_batches_are_not_blamed(changes, tmp_path):
    costs = WithHead(noise=0.01)
    workload = [Request(arrival_ns=n * 250 * 10**6, input_tokens=10 + n % 5 * 10, output_tokens=16) for n in range(40)]

    def slow_down(simulation):
        if simulation.now_ns - EPOCH_NS > 5e9:
            simulation.slow_steps[simulation.num_steps + 1] = 2

    def run(name, **settings):
        simulation = Simulation(make_limits(**settings), costs, after_step=slow_down).run(workload)
        return tracekit.open(simulation.write(tmp_path / name))

    real = run("after.jsonl", **changes).diagnose(test_advice=False).metrics
    assert headlines(run("before.jsonl").whatif(**changes).metrics) == pytest.approx(headlines(real), rel=0.1)


def test_hits_are_held_where_the_trace_does_not_say_who_shares(tmp_path):
    path = record(tmp_path, "retrieval")
    path.write_text(path.read_text().replace("tracekit.cache.share", "other.share"))
    trace = tracekit.open(path)
    prediction = trace.whatif()
    assert "hits are held as they were" in prediction.warnings[0]
    hits = tracekit.open(prediction.save(tmp_path / "p.jsonl")).requests().cached_tokens
    assert list(hits) == list(trace.requests().cached_tokens)
    assert hits.sum() > 0


def test_it_declines_without_steps_or_settings(stalled, tmp_path):
    scenario = SCENARIOS["chat"](Traffic(COSTS.calibration(), seed=1))
    flat = other_engines.flat(Simulation(make_limits(), COSTS).run(scenario.workload[:3]), "vllm-v1")
    traces = {
        "or more requests.*--scheduler-cls": other_engines.write(tmp_path / "flat.jsonl", flat),
        "has none": copy_without(
            stalled, tmp_path / "t.jsonl", lambda span: "tracekit.step.kinds" in attributes_of(span)
        ),
        "no valid token_budget": one_stall().write(tmp_path / "paper.jsonl"),
    }
    for words, path in traces.items():
        with pytest.raises(tracekit.TracekitError, match=words):
            tracekit.open(path).whatif(token_budget=64)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("whatif --set budget=3", "there is no setting 'budget'"),
        ("whatif --set token_budget", "takes NAME=VALUE"),
        ("whatif --set token_budget=0", "at least 1"),
        ("whatif --set rate=nan", "rate must be"),
        ("whatif --set chunked_prefill=maybe", "true or false"),
        ("whatif --set decode_max_seqs=3", "needs disaggregate=true"),
        ("whatif --out TRACE", "is not a prediction"),
        ("whatif --recorded rate=2", "no setting of a recorded engine"),
        ("whatif --recorded max_seqs=3", "the trace records max_seqs="),
        ("plan", "needs a target"),
        ("plan --slo-ttft-ms 99 --rate 0", "rate must be"),
        ("plan --slo-ttft-ms 99 --within-target 90", "at most 1"),
        ("plan --slo-ttft-ms 99 --set replicas=2", "chooses replicas"),
        ("sweep --vary rate=0:4:3", "FROM:TO:COUNT"),
        ("sweep --vary rate=1,2 --set rate=3", "both varied and set"),
        ("sweep --vary replicas=2 --real nowhere", "leave replicas out"),
    ],
)
@pytest.mark.usefixtures("open_once")
def test_bad_input_is_one_line(arguments, words, stalled, cli):
    command, *rest = (stalled if word == "TRACE" else word for word in arguments.split())
    result = cli(command, stalled, *rest)
    assert result.code == 2
    assert len(result.err.splitlines()) == 1
    assert words in result.err


@pytest.mark.parametrize(
    "name", only_some(["prefill_interference", "queueing", "kv_pressure", "small_token_budget", "cache_eviction"])
)
def test_a_recommendation_really_removes_its_finding(name, opened, tmp_path):
    finding = opened(name).diagnose().findings[0]
    advised = finding.recommendation
    after = tracekit.open(record(tmp_path, name, **advised.settings)).diagnose(test_advice=False)
    assert finding.cause not in [one.cause for one in after.findings]
    assert {m: effect["after"] for m, effect in advised.effects.items()} == pytest.approx(
        headlines(after.metrics), rel=0.2
    )
    assert advised.flags in finding.advice
    assert advised.better
    if name == "prefill_interference":
        assert "ttft_p99_ms" in advised.worse
        assert "TTFT p99" in finding.trade_off


def test_advice_that_cannot_meet_the_targets_says_so(trace):
    finding = next(f for f in trace.diagnose(slo_ttft_ms=100, slo_itl_ms=25).findings if f.recommendation)
    assert "No setting tried gets 90%" in finding.advice
    assert finding.recommendation.within_target["after"] < 0.9


@pytest.mark.thorough
def test_step_six_weighs_pools_either_way(trace):
    tight = check_named(trace.diagnose(slo_ttft_ms=600, slo_tpot_ms=16), "Separate pools?")
    loose = check_named(trace.diagnose(slo_ttft_ms=2000, slo_itl_ms=60), "Separate pools?")
    assert tight.summary.startswith("Worth it.")
    assert loose.summary.startswith("Not worth it.")
    assert (tight.outcome, loose.outcome) == ("found", "clear")
    assert "two copies of the weights (1 GiB each)" in loose.summary
    assert "of KV a request" in loose.summary


def test_a_sweep_has_a_frontier_a_best_and_a_goodput_that_is_the_edge(trace, stalled, cli, tmp_path):
    sweep = trace.sweep(
        chunked_prefill=True, repeat=4, token_budget=[16, 48, 256, 4096], slo_ttft_ms=1000, slo_itl_ms=30
    )
    tails = [(p.metrics["ttft_ms"]["p99"], p.metrics["itl_ms"]["p99"]) for p in sweep.points]
    assert tails == sorted(tails, reverse=True)
    assert [point.settings for point in sweep.points if not point.is_on_frontier] == []
    assert sweep.best["token_budget"] == 48
    rate = sweep.goodput[1]["requests_per_s_per_device"] / sweep.points[1].requests_per_s
    around = trace.sweep(**sweep.best, rate=[rate, 1.1 * rate], slo_ttft_ms=1000, slo_itl_ms=30)
    assert [point.is_sustained for point in around.points] == [True, False]
    result = cli("sweep", stalled, "--vary", "rate=0.5:4:4", "--slo-ttft-ms", 300, "--out", tmp_path / "s.html")
    assert "rate=2" in result.out
    assert "Goodput" in result.out
    assert "Attainment by rate" in (tmp_path / "s.html").read_text()


def test_sliders_move_the_prediction(trace):
    controls, panel = tracekit.whatif_sliders(trace).children
    named = {control.description: control for control in controls.children}
    before = panel.content
    named["chunked_prefill"].value, named["token_budget"].value = True, 64
    assert "token_budget=64 chunked_prefill=true" in panel.content["html"]
    assert panel.content["specs"] != before["specs"]
