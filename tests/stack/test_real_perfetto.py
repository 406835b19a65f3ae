"""An exported timeline loads in Perfetto's own trace processor, with nothing dropped."""

import json
import os
import subprocess

import pytest

from tests.conftest import ROOT

SUMMARY = """
    SELECT json_object(
        'slices', (SELECT count(*) FROM slice WHERE dur >= 0),
        'counters', (SELECT count(*) FROM counter),
        'complaints', (SELECT json_group_array(name) FROM stats WHERE value > 0 AND severity != 'info')
    )
"""


def loaded(timeline):
    folder = os.environ.get("PERFETTO_UI") or pytest.skip("needs Perfetto: make test-pull")
    command = ["node", ROOT / "tests" / "support" / "perfetto_query.js", folder, timeline, SUMMARY]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.fixture(scope="module", autouse=True)
def _perfetto_complains(tmp_path_factory):
    """Of slices that overlap without nesting."""
    path = tmp_path_factory.mktemp("perfetto") / "bad.json"
    path.write_text(json.dumps([{"ph": "X", "name": "a", "pid": 1, "tid": 2, "ts": at, "dur": 10} for at in (0, 5)]))
    assert loaded(path)["complaints"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((f"{name}.jsonl.gz", []) for name in ("kv_pressure", "kv_transfer", "host_stall", "vllm/plug-in")),
        ("vllm/own-spans.jsonl.gz", []),
        ("fleet", ["--since", "20", "--until", "25"]),
    ],
)
def test_every_event_is_kept(cli, tmp_path, name, flags):
    assert cli("export", ROOT / "sample_traces" / name, *flags, "--out", tmp_path / "timeline.json").code == 0
    kinds = [event["ph"] for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]]
    expected = {"slices": kinds.count("X") + kinds.count("i"), "counters": kinds.count("C"), "complaints": []}
    assert loaded(tmp_path / "timeline.json") == expected
