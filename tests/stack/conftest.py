import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

import tracekit
from tests.support.servers import collecting, serving
from tests.support.waiting import wait_until

KEY = "open-sesame"
PREFIX_KEY = "a key for the whole fleet"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    flags = ("--out", folder / "server.jsonl", "--max-body-mib", 1, "--max-seqs", 8, "--max-queued", 40)
    flags += ("--label-header", "X-Tenant=user.id", "--label-header", "x-conversation-id=gen_ai.conversation.id")
    with serving(folder, *flags, TRACEKIT_API_KEY=KEY, TRACEKIT_PREFIX_KEY=PREFIX_KEY) as running:
        running.trace = folder / "server.jsonl"
        yield running
        assert running.stop() == 0
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def collector(tmp_path_factory):
    with collecting(tmp_path_factory.mktemp("collector"), "--max-request-mib", 5) as running:
        yield running


def recorded(server, *request_ids):
    """The server's trace, once those requests have ended in it."""
    wanted = [f'"stringValue":"{request_id}"' for request_id in request_ids]
    wait_until(lambda: all(server.trace.read_text().count(text) >= 2 for text in wanted))
    return tracekit.open(server.trace)


def metrics_of(url):
    families = text_string_to_metric_families(requests.get(f"{url}/metrics", headers=AUTHORIZED).text)
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals
