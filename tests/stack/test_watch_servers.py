"""A real `tracekit watch`, with a webhook and a real Prometheus."""

import json
import re
import subprocess

import pytest
import requests

from tests.conftest import ROOT
from tests.support.fleets import Fleet, traffic
from tests.support.prometheus import needs_prometheus, scraping
from tests.support.servers import free_port, http_stand_in, tracekit_process
from tests.support.waiting import wait_until
from tracekit.transport.watch import webhook as posting
from tracekit.transport.watch.webhook import Webhook

RULES, DASHBOARD = ROOT / "monitoring" / "alerts.yml", ROOT / "monitoring" / "dashboard.json"
HOST = 'gpu"7\\\n<b>'


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(posting, "_FIRST_WAIT_S", 0.01)


def test_events_outlast_an_outage_and_a_restart_and_the_url_is_never_shown(tmp_path, caplog):
    with Webhook(f"http://user:SECRET@127.0.0.1:{free_port()}/SECRET?SECRET", tmp_path) as hook:
        for number in range(3):
            hook.add({"number": number})
        wait_until(lambda: hook.num_failures)
    statuses = iter([503, 302, 200, 400, 429, 204])
    with (
        http_stand_in(lambda _: (next(statuses), {"location": "/elsewhere"}, b"")) as receiver,
        Webhook(f"{receiver.url}/SECRET", tmp_path) as hook,
    ):
        assert hook.flush(120)
    assert [json.loads(request.body)["number"] for request in receiver.requests] == [0, 0, 0, 1, 2, 2]
    assert (hook.num_failures, hook.num_dropped) == (3, 1)
    assert "the webhook on 127.0.0.1 cannot be reached" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_long_outage_drops_the_oldest_events(tmp_path, monkeypatch):
    monkeypatch.setattr(posting, "_MOST_WAITING", 2)
    hook = Webhook("http://127.0.0.1/", tmp_path)
    for number in range(3):
        hook.add({"number": number})
    assert ([json.loads(path.read_text())["number"] for path in hook.waiting()], hook.num_dropped) == ([1, 2], 1)


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    """It starts on an empty folder, in which an overloaded replica then appears."""
    folder = tmp_path_factory.mktemp("watch")
    (spans := folder / "spans").mkdir()
    flags = ("--state", folder / "state", "--metrics-port", 0, "--max-lag-s", 1)
    with (
        http_stand_in(lambda _: (200, {}, b"")) as receiver,
        tracekit_process(folder, "watch", spans, *flags, TRACEKIT_WEBHOOK=f"{receiver.url}/SECRET") as running,
    ):
        fleet = Fleet(slots=2, resources={0: {"host.name": HOST}}).run(traffic(9, 8))
        fleet.write(folder / "spans.jsonl").rename(spans / "spans.jsonl")
        running.posts = wait_until(lambda: receiver.requests)
        yield running
        assert running.stop() == 0
        assert not re.search("Traceback|SECRET", running.log.read_text())


def test_an_incident_is_printed_posted_and_counted(watcher):
    (printed,) = (json.loads(line) for line in watcher.log.read_text().splitlines() if line.startswith("{"))
    assert [json.loads(post.body) for post in watcher.posts] == [printed]
    assert (printed["cause"], printed["instance_names"]) == ("queueing", [HOST])
    wait_until(lambda: 'incidents_total{cause="queueing"} 1.0' in requests.get(f"{watcher.url}/metrics").text)


@needs_prometheus
def test_prometheus_scrapes_it_fires_the_alert_and_answers_every_query_of_the_dashboard(watcher, tmp_path):
    page = requests.get(f"{watcher.url}/metrics").text
    assert subprocess.run(["promtool", "check", "metrics"], input=page, text=True).returncode == 0
    assert set(re.findall(r"tracekit_watch_\w+", RULES.read_text())) <= set(re.findall(r"(?m)^\w+", page))
    with scraping(watcher.url, tmp_path, "tracekit-watch", [RULES]) as prometheus:

        def answer(query):
            query = re.sub(r"\$__(range|rate_interval)", "1m", query).replace("$watcher", ".*")
            return (prometheus.ask("query", query=query) or {}).get("result")

        (alert,) = wait_until(lambda: answer('ALERTS{alertstate="firing"}'))
        assert (alert["metric"]["alertname"], alert["metric"]["cause"]) == ("TracekitIncident", "queueing")
        assert answer("tracekit_watch_replica_incident")[0]["metric"]["replica"] == HOST
        wait_until(lambda: answer("rate(tracekit_watch_spans_total[1m])"))
        queries = [
            target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]
        ]
        assert [query for query in queries if not answer(query)] == []
        assert {rule["health"] for group in prometheus.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


@needs_prometheus
def test_each_rule_fires_when_it_should_and_not_otherwise(tmp_path):
    """A series has a value a minute, and the alerts are those that fire after 20."""
    healthy = {
        "up": "1x20",
        "tracekit_watch_open_incidents": "0x20",
        "tracekit_watch_replicas": "0x20",
        "tracekit_watch_heartbeat_timestamp_seconds": "0+60x20",
        "tracekit_watch_judged_timestamp_seconds": "-20+60x20",
        "tracekit_watch_spans_total": "0+1000x20",
        "tracekit_watch_failed_diagnoses_total": "0x20",
        "tracekit_watch_webhook_waiting_events": "0x18 1 1",
        "tracekit_watch_webhook_dropped_events_total": "0x20",
    }
    idle = {"tracekit_watch_spans_total": "7x20", "tracekit_watch_judged_timestamp_seconds": "0x20"}
    cases = [
        (None, {}),
        ("TracekitIncident", {"tracekit_watch_open_incidents": "0x19 1"}),
        ("TracekitReplicaSilent", {"tracekit_watch_replicas": "0x15 1x5"}),
        ("TracekitWatcherDown", {"up": "1x15 0x5"}),
        ("TracekitWatcherStuck", {"tracekit_watch_heartbeat_timestamp_seconds": "600x20"}),
        ("TracekitNoSpans", idle),
        ("TracekitWatcherBehind", {"tracekit_watch_judged_timestamp_seconds": "0+30x20"}),
        ("TracekitDiagnosisFailing", {"tracekit_watch_failed_diagnoses_total": "0x15 1x5"}),
        ("TracekitWebhookFailing", {"tracekit_watch_webhook_waiting_events": "0x10 1x10"}),
        ("TracekitWebhookFailing", {"tracekit_watch_webhook_dropped_events_total": "0x15 1x5"}),
    ]
    assert {name for name, _ in cases[1:]} == set(re.findall(r"alert: (\w+)", RULES.read_text()))
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f'{name}{{job="tracekit-watch",state="silent"}}', "values": values}
                for name, values in (healthy | changed).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, changed in cases
    ]
    (path := tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    for command in (("check", "rules", RULES), ("test", "rules", path)):
        assert subprocess.run(["promtool", *command]).returncode == 0
