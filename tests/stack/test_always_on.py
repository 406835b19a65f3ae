"""Real processes at detail `changes`, with files that rotate."""

import pytest
import requests

import tracekit
from tests.support.servers import collecting, serving


@pytest.mark.thorough
@pytest.mark.parametrize("pools", [(), ("--disaggregate",)], ids=["one engine", "pools"])
def test_a_servers_files_and_its_collectors_hold_every_token(tmp_path, pools):
    flags = ("--compress", "--rotate-mib", 0.0001, "--keep-gib", 1)
    with collecting(tmp_path, *flags) as collector:
        out = ("--out", tmp_path / "own" / "llm.jsonl", "--detail", "changes")
        with serving(tmp_path, *out, *flags, *pools, OTEL_EXPORTER_OTLP_ENDPOINT=collector.urls[1]) as server:
            for _ in range(3):
                body = {"model": "tiny-random", "prompt": [1, 2, 3], "max_tokens": 300, "ignore_eos": True}
                requests.post(f"{server.url}/v1/completions", json=body).raise_for_status()
            assert server.stop() == 0
        assert collector.stop() == 0
    assert "llm-*.jsonl.gz" in server.log.read_text()
    for folder in (tmp_path / "own", collector.folder):
        assert len(list(folder.glob("*.jsonl.gz"))) == len(list(folder.iterdir())) > 1
        with tracekit.open(folder) as trace:
            assert (len(trace.sql("FROM tokens")), trace.diagnose(test_advice=False).problems) == (900, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve --keep-hours 1", "without --out"),
        ("collect --out spans --keep-gib nan", "keep_gib must be a number above 0"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split())
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert words in result.err
