"""One clear line, exit 2, and nothing written."""

import gzip

import pytest

from tests.support.paper import one_stall

RUN = "run --model tiny-random --out out.jsonl"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    good = one_stall().write(tmp_path / "good.jsonl").read_bytes()
    contents = {
        "empty.jsonl": b"",
        "text.jsonl": b"hello\n",
        "binary.jsonl": bytes(range(128, 256)),
        "array.jsonl": b"[1, 2]\n",
        "deep.jsonl": b"[" * 100_000 + b"\n",
        "no-time.jsonl": good.replace(b'"startTimeUnixNano":"1', b'"startTimeUnixNano":"x'),
        "no-id.jsonl": good.replace(b'"spanId"', b'"other"'),
        "rotten.gz": gzip.compress(good)[:20] + b"\0" * 300,
        "fake.duckdb": b"12345678DUCK" + b"\0" * 100,
        "work.jsonl": b'{"input_length": 100, "output_length": 5}\n',
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "folder").mkdir()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("diagnose missing.jsonl", "missing.jsonl does not exist"),
        ("diagnose folder", "no span files"),
        ("requests empty.jsonl", "holds no spans"),
        ("blame text.jsonl", "line 1: not valid JSON"),
        ("diagnose binary.jsonl", "not UTF-8"),
        ("diagnose work.jsonl", "JSON, but not spans"),
        ("diagnose array.jsonl", "JSON, but not spans"),
        ("diagnose deep.jsonl", "nested past the limit"),
        ("diagnose no-time.jsonl", "startTimeUnixNano"),
        ("diagnose no-id.jsonl", "spanId"),
        ("diagnose rotten.gz", "gzip"),
        ("diagnose fake.duckdb", "cannot open the store"),
        ("diagnose good.jsonl --run other", "it has 'paper'"),
        ("diagnose good.jsonl --instance other", "it has engine-0"),
        ("diagnose good.jsonl --since-s nan", "seconds"),
        ("diagnose good.jsonl --slo-ttft-ms 0", "above 0"),
        ("diagnose good.jsonl --slo-ttft-ms soon", "--slo-ttft-ms"),
        ("diagnose good.jsonl --fail-on-violation", "needs a target"),
        ("requests good.jsonl --id nobody", "no request has the id"),
        ("ingest good.jsonl text.jsonl --db new.duckdb", "text.jsonl, line 1"),
        ("diagnose good.jsonl --run paper --all-runs", "not both"),
        ("ingest good.jsonl --db text.jsonl", "not a tracekit store"),
        ("ingest good.jsonl --db text.jsonl/new.duckdb", "cannot write the store"),
        ("capacity missing.csv", "does not exist"),
        ("kv --model folder", "config.json does not exist"),
        (RUN, "either --scenario or --workload"),
        (f"{RUN} --scenario nope", "there are chat,"),
        (f"{RUN} --workload text.jsonl", "CSV header"),
        (f"{RUN} --workload work.jsonl --token-budget 0", "token_budget must be"),
        (f"{RUN} --workload work.jsonl --policy fair", "decode_first, prefill_first, static"),
        (f"{RUN} --workload work.jsonl --detail some", "full, steps"),
        (f"{RUN} --workload work.jsonl --length-scale 0", "above 0"),
        (f"{RUN} --workload work.jsonl --device tpu", "device must be"),
        (f"{RUN} --workload work.jsonl --dtype int3", "dtype must be"),
        (f"{RUN} --workload work.jsonl --num-blocks 2", "num_blocks is 2"),
        (f"{RUN} --workload work.jsonl --num-blocks 10000000000", "lower num_blocks"),
        (f"{RUN} --workload work.jsonl --no-chunked-prefill --token-budget 50", "exceeds token_budget"),
        (f"{RUN} --workload work.jsonl --out work.jsonl", "different files"),
        (f"{RUN} --workload work.jsonl --out out.csv", "must end in .jsonl"),
        (f"{RUN} --workload work.jsonl --out text.jsonl/out.jsonl", "cannot write spans"),
        (f"{RUN} --workload work.jsonl --model ./nowhere", "neither a folder nor"),
        (f"{RUN} --workload work.jsonl --model folder", "no config.json"),
    ],
)
def test_bad_input(cli, tmp_path, command, cause):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    before = snapshot()
    result = cli(*command.split())
    assert (result.code, result.out) == (2, "")
    assert cause in result.err
    assert len(result.err.splitlines()) == 1
    assert snapshot() == before
