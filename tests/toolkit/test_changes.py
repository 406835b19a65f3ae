"""Detail `changes` must give what detail `steps` gives, and when damaged, less of it but nothing else."""

import random
from collections import Counter
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

import tracekit
from benchmarks.simulation import EPOCH_NS, Simulation, make_limits
from benchmarks.speculation import speculating
from instrumented_engine import TraceConfig
from instrumented_engine.records import Loss, Step
from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.provider_bridge import ProviderBridge
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.spans import SpanBuilder
from instrumented_engine.telemetry.step_changes import ChangeEncoder
from tests.conftest import ROOT
from tests.support.thorough import only_some
from tests.support.traces import as_read
from tests.test_properties import random_case
from tracekit.diagnosis.problems import problems
from tracekit.formats.workloads.request import Request
from tracekit.store.database import connect
from tracekit.store.digest import decoding
from tracekit.store.digest.change_lists import ChangeDecoder
from tracekit.store.files import attach_trace
from tracekit.trace import connection

FULL, CHANGES = "tracekit.step.members", "tracekit.step.changes"
KINDS = ("prefill", "decode", "recompute")
TRACE = TraceConfig(run_name="twin", detail="changes")
RESOURCE = describe_run(TRACE, make_limits(), {})


def step(step_id, *members, step_ns=10**7):
    """Each member is its key, kind, new tokens, context and output tokens."""
    start_ns = EPOCH_NS + step_id * step_ns
    columns = zip(*members, strict=True) if members else [()] * 5
    return Step(step_id, start_ns, start_ns + step_ns, *columns, [], 0, "none", 0, 0)


def members_of(one):
    return sorted(zip(one.keys, one.kinds, one.new_tokens, one.context_tokens, one.output_tokens, strict=True))


def decode(texts):
    """Each step's members, or None. A text that starts with `!` is a full list."""
    decoder = ChangeDecoder()
    for no, text in enumerate(texts):
        decoder.read(no, True, text.startswith("!"), text.removeprefix("!"))
    decoder.interrupt(len(texts))
    steps = [None if no in decoder.unreadable_nos else [] for no in range(len(texts))]
    for first_no, length, key, kind_no, new, context, output in zip(*[iter(decoder.pieces)] * 7, strict=True):
        for n in range(length):
            steps[first_no + n].append((key, KINDS[kind_no - 1], new, context + n, output))
    return [members and sorted(members) for members in steps]


def encode(steps):
    return ["!" + found[FULL] if FULL in found else found[CHANGES] for found in map(ChangeEncoder().attributes, steps)]


def unruly_steps(seed, length=60):
    """No scheduler would do this: members skip steps, contexts jump, and counts outgrow the columns."""
    rng, contexts, steps = random.Random(seed), Counter(), []
    for step_id in range(length):
        members, draft_chance = [], rng.choice([0, 0, 0.1, 1])
        for key in rng.sample(range(12), rng.choice([0, *[11, 12, 12] * 5])):
            kind = rng.choice(KINDS) if rng.random() < 0.05 else "decode"
            new = rng.choice([0, 2, 5, 61, 62]) if rng.random() < draft_chance else 1
            output = rng.randint(0, new) if new != 1 else int(rng.random() < 0.98)
            contexts[key] = max(contexts[key] + (rng.choice([-32, -31, -1, 1, 30, 31]) * (rng.random() < 0.05)), 0)
            members.append((key, kind, new, contexts[key], output))
            contexts[key] += output
        steps.append(step(step_id, *members))
    return steps


def twin_batches(records, records_per_batch=25, resource=RESOURCE):
    """By detail. The twins have the same span ids, so that nothing need be left out of a comparison."""
    twins, state = {}, random.getstate()
    for detail in ("steps", "changes"):
        random.setstate(state)
        builder, starts = SpanBuilder([resource], detail), range(0, len(records), records_per_batch)
        twins[detail] = [spans for n in starts for _, spans in builder.batches(records[n : n + records_per_batch])]
    return twins


def write(path, batches, resource=RESOURCE):
    path.write_bytes(b"".join(encode_line(resource, spans) for spans in batches))
    return path


def digest_rows(path):
    with closing(connect()) as db:
        attach_trace(db, path)
        return [db.sql(f"FROM _digest_{table} ORDER BY ALL").fetchall() for table in ("steps", "stretches")]


def without_steps(batches, step_ids):
    return [
        [one for one in spans if one.name != "engine_step" or one.attributes["tracekit.step.id"] not in step_ids]
        for spans in batches
    ]


def test_the_example_in_the_docs():
    steps = [
        step(0, (7, "decode", 1, 40, 1), (8, "decode", 1, 12, 1)),
        step(1, (7, "decode", 1, 41, 1), (8, "decode", 1, 13, 1)),
        step(2, (9, "prefill", 30, 0, True), (7, "decode", 1, 42, 1)),
        step(3, (7, "decode", 4, 43, 3), (9, "decode", 4, 30, 1)),
    ]
    texts = ["!7:40,8:12,=71", "=73", "-8,9:0:p30:1,=91", "*4/31/0,=101"]
    assert encode(steps) == texts
    assert decode(texts) == list(map(members_of, steps))


def test_any_steps_come_back_as_they_were():
    for steps in map(unruly_steps, range(40)):
        assert decode(encode(steps)) == list(map(members_of, steps))


def test_a_spoiled_text_costs_the_steps_up_to_the_next_full_list_and_changes_no_other():
    rng, spoiled = random.Random(0), 0
    for steps in (unruly_steps(seed, 12) for seed in range(400)):
        texts, no = encode(steps), rng.randrange(len(steps))
        text, at = texts[no], rng.randrange(texts[no].startswith("!"), len(texts[no]))
        texts[no] = rng.choice([text[:at], text[:at] + rng.choice("-:,*/=7é\n") + text[at + 1 :]])
        end = next((n for n in range(no + 1, len(texts)) if texts[n].startswith("!")), len(texts))
        expected = list(map(members_of, steps))
        if (found := decode(texts)) != expected:
            assert found == expected[:no] + [None] * (end - no) + expected[end:]
            spoiled += 1
    assert spoiled > 300


@pytest.mark.parametrize(
    "text",
    [
        *("", "=", "=72", "-9,=73", "-8,-8,=50", "-8,8:13,=73", "8:13,7:41,=73", "7:41,7:41,=73", "!-7,8:13,=23"),
        *("*1/111/0,=73", "*1/1/Z,=11", "-7,-8,*1/1/0,=0", "7:41:x1:1,=73", "=" + "9" * 5000, "[1]", "[" * 5000),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_so_is_unreadable(text):
    first, last = [(7, "decode", 1, 40, 1), (8, "decode", 1, 12, 1)], [(7, "decode", 1, 43, 1)]
    assert decode(["!7:40,8:12,=71", text, "=75", "!7:43,=52"]) == [first, None, None, last]


def test_when_a_full_list_is_written():
    def listed(steps, *, loss_at=None, batch=1000):
        records = [*steps[:loss_at], Loss(EPOCH_NS, 1), *steps[loss_at:]] if loss_at else steps
        spans = (span for spans in twin_batches(records, batch)["changes"] for span in spans)
        return [span.attributes["tracekit.step.id"] for span in spans if FULL in span.attributes]

    steady = [step(n, (1, "decode", 1, n, 1)) for n in range(150)]
    assert listed(steady) == [0, 100]
    assert listed(steady, batch=60) == [0, 60, 100, 120]
    assert listed(steady, loss_at=7) == [0, 7, 100]
    assert listed(steady[:5] + steady[6:]) == [0, 6, 100]
    assert listed([step(n, (1, "decode", 1, n, 1), step_ns=6 * 10**8) for n in range(8)]) == [0, 3, 6]
    assert listed([step(n, (n // 3, "decode", 1, n, 1)) for n in range(5)]) == [0, 3]


def test_the_digest_is_the_same_however_odd_or_wide_the_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_STEPS_PER_FETCH", 70)
    monkeypatch.setattr(decoding, "_VALUES_PER_INSERT", 3000)
    wide = [step(n, *((key, "decode", 1, 1000 + n, 1) for key in range(400))) for n in range(200, 203)]
    twins = twin_batches(unruly_steps(0, 200) + wide)
    assert [len(part) for part in twins["changes"][-1][0].attributes[FULL]] == [2000, 1497]
    steps, changes = (digest_rows(write(tmp_path / f"{detail}.jsonl", twins[detail])) for detail in twins)
    assert len(steps[0]) == 203
    assert steps == changes


def test_a_trace_that_begins_or_breaks_mid_batch_resumes_at_the_next_full_list(tmp_path):
    workload = [Request(arrival_ns=0, input_tokens=8, output_tokens=60)] * 3
    twins = twin_batches(Simulation(make_limits()).run(workload).records, 20)
    changes = write(tmp_path / "changes.jsonl", without_steps(twins["changes"], {0, 1, 30}) + twins["changes"][2:3])
    steps = write(tmp_path / "steps.jsonl", without_steps(twins["steps"], {*range(17), *range(30, 37)}))
    assert digest_rows(changes) == digest_rows(steps)
    assert as_read(changes).problems[:3] == [
        "17 steps from before the trace begins, as when old files have been pruned.",
        "7 steps missing: step ids skip them.",
        "21 step spans left out for listing changes to a missing step, being malformed or repeating a step id.",
    ]


@pytest.mark.thorough
def test_a_restart_under_one_resource_is_seen(tmp_path):
    resource = {name: fact for name, fact in RESOURCE.items() if name != "tracekit.instance.life"}
    lives = [
        twin_batches(Simulation(make_limits()).run([Request(arrival_ns=ns, input_tokens=8, output_tokens=9)]).records)
        for ns in (0, 10**10)
    ]
    steps, changes = (
        digest_rows(write(tmp_path / f"{detail}.jsonl", lives[0][detail] + lives[1][detail], resource))
        for detail in ("steps", "changes")
    )
    assert len({row[0] for row in changes[0]}) == 2
    assert steps == changes


def test_under_a_hosts_sampler_every_step_that_is_kept_can_be_read():
    exporter, provider = InMemorySpanExporter(), TracerProvider(TraceIdRatioBased(0.7))
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    steps = unruly_steps(0)
    ProviderBridge(TraceConfig(detail="changes", tracer_provider=provider), [RESOURCE], None).send(steps)
    kept = [span.attributes for span in exporter.get_finished_spans()]
    texts = ["!" + found[FULL] if FULL in found else found[CHANGES] for found in kept]
    assert 0 < sum(CHANGES in found for found in kept) < len(kept) < len(steps)
    assert decode(texts) == [members_of(steps[found["tracekit.step.id"]]) for found in kept]


def test_the_released_schema_2_opens_whole():
    """It has every kind of word, and a text in two parts. It was written once: never write it again."""
    with tracekit.open(ROOT / "tests/formats/spans-2.jsonl.gz") as trace:
        db = connection(trace)
        sums = "SELECT count(*), sum(new_tokens), sum(context_tokens), sum(output_tokens) FROM members"
        assert (db.sql(sums).fetchall(), problems(db)) == ([(1624, 5294, 53262, 2266)], [])


def lossy_twins(seed):
    """Whole batches are lost. With an odd seed so are single steps, as when a collector has made its own batches."""
    rng = random.Random(seed)
    simulation, workload = random_case(seed, max_steps=150)
    simulation.abort_chance = 0.03
    records = simulation.run(workload).records
    if seed % 3:
        records = list(speculating(records, draft_chance=rng.choice([0.2, 1]), is_async=seed % 3 == 2, seed=seed))
    resource = describe_run(TRACE, simulation.limits, {})
    twins = twin_batches(records, 15, resource)
    lost = rng.sample(range(1, len(twins["steps"])), rng.choice([0, 1, 2]))
    twins = {detail: [spans for n, spans in enumerate(twins[detail]) if n not in lost] for detail in twins}
    listed = {
        span.attributes["tracekit.step.id"]: FULL in span.attributes
        for spans in twins["changes"]
        for span in spans
        if span.name == "engine_step"
    }
    gone = set(rng.sample(list(listed), 2 * (seed % 2)))
    unreadable = set(gone)
    for step_id, is_full in listed.items():
        if not is_full and step_id - 1 in unreadable:
            unreadable.add(step_id)
    twins = {detail: without_steps(twins[detail], gone) for detail in twins}
    for span in (span for spans in twins["steps"] for span in spans if span.name == "engine_step"):
        if span.attributes["tracekit.step.id"] in unreadable:
            del span.attributes["tracekit.step.requests"]
    return resource, twins, {"records": records, "lost": lost, "unreadable": unreadable - gone}


def analyses(path):
    def or_refusal(analysis):
        try:
            return analysis()
        except tracekit.TracekitError as error:
            return str(error)

    with tracekit.open(path) as trace:
        views = ("requests", "ledger", "queue_reasons", "tokens", "steps", "members", "preemptions", "stalls", "blame")
        return {
            **{view: trace.sql(f"FROM {view} ORDER BY ALL").to_csv() for view in (*views, "cost_models", "pauses")},
            **trace.diagnose(slo_ttft_ms=50, test_advice=False).to_dict(),
            "incidents": trace.incidents().to_csv(),
            "cohorts": trace.cohorts().to_csv(),
            "story": trace.story(trace.requests().request_id.iloc[-1]),
            "capacity": trace.capacity(),
            "whatif": or_refusal(lambda: trace.whatif(token_budget=16).metrics),
        }


@pytest.mark.parametrize("seed", only_some(range(1, 31), 30))
def test_every_analysis_is_equal_on_steps_and_changes(seed, tmp_path):
    """Both lack the same spans. A step that `changes` cannot read for that reason is malformed in `steps`."""
    resource, twins, facts = lossy_twins(seed)
    steps, changes = (analyses(write(tmp_path / f"{detail}.jsonl", twins[detail], resource)) for detail in twins)
    assert sum(int(line.split()[0]) for line in changes["problems"] if "left out" in line) == len(facts["unreadable"])
    assert steps == changes


def test_the_case_that_always_runs_is_an_awkward_one():
    facts = lossy_twins(1)[2]
    records = facts["records"]
    assert facts["lost"] and facts["unreadable"]
    assert any(getattr(record, "preemptions", None) for record in records)
    assert any(getattr(record, "status", None) == "aborted" for record in records)
    assert any(max(record.output_tokens) > 1 for record in records if isinstance(record, Step))
