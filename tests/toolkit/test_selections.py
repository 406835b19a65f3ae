"""A selection limits what is read, and whatever is found is about it."""

from dataclasses import replace

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tests.support.walks import open_view, pick
from tracekit.experiments.traffic import Traffic
from tracekit.trace import connection, only_request

S = 10**9


def stalled(name, documents):
    """Chats for a minute, and long prompts as {second: steps' worth}."""
    traffic = Traffic(Costs().calibration(), seed=0)
    load = [
        replace(traffic.documents([at_s * S], steps)[0], request_id=f"{name}-at-{at_s}")
        for at_s, steps in documents.items()
    ]
    load += traffic.chats(range(0, 60 * S, S // 4))
    return Simulation(make_limits(chunked_prefill=False)).run(sorted(load, key=lambda request: request.arrival_ns))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    for name, documents in {"a": {5: 150, 8: 150}, "b": {10: 120, 45: 60, 48: 60, 51: 60}}.items():
        facts = {"service.instance.id": name, "tracekit.run.name": "fleet"}
        stalled(name, documents).write(folder / f"{name}.jsonl", facts=facts)
    with tracekit.open(folder) as trace:
        yield trace


@pytest.mark.parametrize(
    ("selection", "culprits"),
    [
        ({"since_s": 40}, {"b-at-45", "b-at-48", "b-at-51"}),
        ({"instance": "a"}, {"a-at-5", "a-at-8"}),
        ({"instance": "b", "until_s": 20}, {"b-at-10"}),
    ],
    ids=["window", "instance", "both"],
)
def test_culprits_and_evidence_come_from_the_selection(fleet, selection, culprits):
    selected = fleet.select(**selection)
    finding = selected.diagnose(test_advice=False).findings[0]
    assert finding.cause == "prefill_interference"
    assert set(finding.culprits) == culprits
    own = selected.sql("""
        SELECT span_id FROM requests UNION
        SELECT step.span_id FROM steps AS step SEMI JOIN requests AS request
        ON step.instance = request.instance AND step.end_ns > request.start_ns AND step.start_ns < request.end_ns
    """)
    cited = {span_id for evidence in finding.evidence for span_id in evidence.span_ids}
    assert cited
    assert cited <= set(own.span_id)


def test_a_calm_window_of_a_troubled_run_has_no_finding(fleet):
    assert fleet.select(since_s=25, until_s=35).diagnose(test_advice=False).findings == []


def test_a_brushed_window_names_only_those_who_did_harm_in_it(fleet):
    def named():
        return {mark["label"].split()[1] for mark in open_view(walk, "streams").marks if "seconds" in mark}

    walk = fleet.select(instance="a").walk()
    assert named() >= {"a-at-5", "a-at-8"}
    pick(walk, window=[4000, 7000])
    assert named() & {"a-at-5", "a-at-8"} == {"a-at-5"}
    pick(walk, window=[30_100, 30_200])  # Between two chats' prompts.
    assert named() == set()


def test_one_requests_story_reads_only_the_steps_around_it(fleet):
    def steps_read(trace):
        return connection(trace).sql("SELECT count(*) FROM _steps").fetchall()[0][0]

    assert steps_read(only_request(fleet, "b-at-45")) < steps_read(fleet) / 20
