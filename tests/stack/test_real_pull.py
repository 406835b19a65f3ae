"""Spans sent to a real Jaeger, or written into the exporter's table in ClickHouse's engine, and pulled back."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest

import tracekit
from tests.conftest import ROOT
from tests.support import backends, real_backends
from tests.support.paper import one_stall
from tests.support.pulled import SHAPES, around, assert_same_diagnosis, assert_same_spans, write_run

WITHIN_NS = {"jaeger": 2000, "clickhouse": 0}


def needed(variable):
    return os.environ.get(variable) or pytest.skip("needs Jaeger and chdb: make test-pull")


@pytest.fixture(scope="module")
def clickhouse(tmp_path_factory):
    with real_backends.clickhouse(needed("CHDB_PYTHON"), tmp_path_factory.mktemp("clickhouse")) as url:
        real_backends.execute(url, "CREATE DATABASE otel")
        yield url


@pytest.fixture(params=WITHIN_NS)
def holding(request):
    """Given spans, a context that yields the URL of a backend which holds just those."""
    if request.param == "jaeger":
        program = needed("JAEGER_PROGRAM")

        def hold(spans):
            return real_backends.jaeger_holding(program, spans)
    else:
        url = request.getfixturevalue("clickhouse")

        def hold(spans):
            real_backends.fill_table(url, "otel.otel_traces", spans)
            return nullcontext(url)

    hold.within_ns = WITHIN_NS[request.param]
    return hold


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_comes_back_with_the_same_spans_and_findings(cli, tmp_path, holding, shape):
    spans, out = write_run(shape, tmp_path / "run.jsonl"), tmp_path / "pulled.jsonl"
    with holding(spans) as url:
        result = cli("pull", url, *around(spans), "--out", out, "--json")
    assert (result.json["spans"], result.json["is_whole"]) == (len(spans), True)
    assert_same_spans(out, spans, holding.within_ns)
    expected = tracekit.open(tmp_path / "run.jsonl").diagnose()
    assert expected.findings
    assert assert_same_diagnosis(out, expected).cannot_tell == expected.cannot_tell


@pytest.mark.parametrize("case", ["noisy_tenant", "healthy_fleet"])
def test_a_window_and_one_request_of_productions_shape(cli, tmp_path, shared_data, holding, case):
    path, out = tmp_path / "run.jsonl", tmp_path / "pulled.jsonl"
    generator = shared_data.parent / "tools" / "incidents" / "generate.py"
    subprocess.run([sys.executable, generator, case, "1", path], check=True, capture_output=True)
    whole = tracekit.open(path)
    requests = whole.requests().sort_values("start_ns")
    since, until = (str(requests.start_ns.iloc[len(requests) * tenths // 10] - 5000) for tenths in (6, 8))
    slowest = requests.loc[requests.ttft_ns.idxmax()]
    with holding(backends.read(path)) as url:
        assert cli("pull", url, "--since", since, "--until", until, "--out", out).code == 0
        assert_same_diagnosis(out, whole.select(since=since, until=until).diagnose(), cost_share=0.05)
        assert cli("pull", url, "--trace-id", slowest.trace_id, "--out", out).code == 0
    (pulled,) = tracekit.open(out).requests().itertuples()
    assert pulled.unexplained_ns <= holding.within_ns
    for name in ("ttft_ns", "queue_ns", "worst_gap_ns"):
        assert getattr(pulled, name) == pytest.approx(slowest[name], abs=2 * holding.within_ns)


def test_a_request_of_separate_pools_brings_both_workers_steps(cli, tmp_path, holding):
    path, out = ROOT / "sample_traces" / "kv_transfer.jsonl.gz", tmp_path / "pulled.jsonl"
    request = tracekit.open(path).requests().iloc[-1]
    with holding(backends.read(path)) as url:
        assert cli("pull", url, "--trace-id", request.trace_id, "--out", out).code == 0
    trace = tracekit.open(out)
    assert trace.sql("SELECT DISTINCT instance FROM _met_steps").shape == (2, 1)
    assert trace.requests().kv_transfer_ns[0] == pytest.approx(request.kv_transfer_ns, abs=holding.within_ns)


def test_a_users_text_stays_text(cli, tmp_path, holding):
    odd = "a') OR 1=1 -- \\' {x} \"é\" %s"
    for number, (service, pod) in enumerate([(odd, odd), (odd, "other"), ("llm", odd)]):
        paper = one_stall(instance=f"engine-{number}")
        paper.resource |= {"service.name": service, "k8s.pod.name": pod}
        spans = backends.read(paper.write(tmp_path / "run.jsonl"))
    filters = ("--service", odd, "--resource", f"k8s.pod.name={odd}")
    with holding(spans) as url:
        assert cli("pull", url, *around(spans), *filters, "--out", tmp_path / "pulled.jsonl").code == 0
    assert {one.resource["service.instance.id"] for one in backends.read(tmp_path / "pulled.jsonl")} == {"engine-0"}


@contextmanager
def capped(url, rows):
    """As a user's profile may be."""
    real_backends.execute(url, f"SET limit = {rows}")
    try:
        yield
    finally:
        real_backends.execute(url, "SET limit = 0")


def test_clickhouses_silent_cap_on_rows_is_worked_around_or_said(cli, tmp_path, clickhouse):
    spans, out = write_run("steps", tmp_path / "run.jsonl"), tmp_path / "pulled.jsonl"
    real_backends.fill_table(clickhouse, "otel.otel_traces", spans + spans[:5])  # A retry stores some twice.
    largest = max(map(len, backends.by_trace(spans + spans[:5]).values()))
    with capped(clickhouse, largest):
        assert cli("pull", clickhouse, *around(spans), "--out", out, "--json").json["is_whole"]
    assert_same_spans(out, spans, within_ns=0)
    with capped(clickhouse, largest - 1):
        assert "only part or none of" in json.dumps(
            cli("pull", clickhouse, *around(spans), "--out", out, "--json").json
        )


def test_a_table_that_is_not_the_exporters_is_named(cli, tmp_path, clickhouse):
    real_backends.execute(clickhouse, "CREATE TABLE otel.other (TraceId String) ENGINE = Memory")
    for table, words in {"other": "it has no SpanId", "absent": "has no table absent"}.items():
        assert words in cli("pull", clickhouse, "--since", "1h", "--table", table, "--out", tmp_path / "out.jsonl").err
