"""A real Dask scheduler with two workers, moto's S3 server and `collect`, all on loopback."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import requests

import tracekit
from tests.support.lakes import write_fleet
from tests.support.paper import one_stall
from tests.support.servers import free_port, tracekit_process
from tests.support.waiting import wait_until
from tracekit.lake import tasks
from tracekit.lake.place import Lake
from tracekit.lake.rollup import KIND

ON_LOOPBACK = ("--host", "127.0.0.1", "--protocol", "tcp", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def running(folder, *arguments):
    with (folder / "servers.log").open("a") as log:
        process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    endpoint = f"http://127.0.0.1:{port}"

    def is_made():
        with suppress(requests.ConnectionError):
            return requests.put(f"{endpoint}/traces").ok

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        made_up = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "DEFAULT_REGION": "us-east-1"}
        alone = {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "EC2_METADATA_DISABLED": "true"}
        for name, text in (made_up | alone | {"ENDPOINT_URL": endpoint}).items():
            patch.setenv(f"AWS_{name}", text)
        with running(folder, "moto.server", "--host", "127.0.0.1", "--port", port):
            wait_until(is_made, 120)
            yield "s3://traces"


@pytest.fixture
def cluster(bucket, tmp_path):
    from distributed import Client

    address, workers = f"tcp://127.0.0.1:{(port := free_port())}", {}
    with ExitStack() as stack:

        def add_worker():
            flags = (*ON_LOOPBACK, "--no-nanny", "--nthreads", 1, "--name", name := f"worker-{len(workers)}")
            workers[name] = stack.enter_context(running(tmp_path, "dask", "worker", address, *flags))

        def kill_a_busy_worker():
            busy = wait_until(lambda: [worker for worker, keys in client.processing().items() if keys], 120)
            workers[client.scheduler_info()["workers"][busy[0]]["name"]].kill()

        stack.enter_context(running(tmp_path, "dask", "scheduler", *ON_LOOPBACK, "--port", port))
        add_worker(), add_worker()
        client = stack.enter_context(Client(address, timeout=120, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(address=address, add_worker=add_worker, kill_a_busy_worker=kill_a_busy_worker)


def test_file_store_bucket_and_cluster_agree_though_workers_are_killed(bucket, cluster, tmp_path, cli, monkeypatch):
    file, lake = write_fleet(tmp_path / "fleet.jsonl"), f"{bucket}/fleet"
    on_cluster = ("--cluster", cluster.address)

    def while_a_worker_is_killed(*command):
        with ThreadPoolExecutor(1) as pool:
            killing = pool.submit(cluster.kill_a_busy_worker)
            answer = cli(*command, *on_cluster, "--json")
            killing.result()
        assert answer.code == 0, answer.err
        return answer.json

    stored = cli("ingest", file, "--db", tmp_path / "store.duckdb", "--json").json
    expected = cli("diagnose", file, "--json").json
    assert expected["findings"][0]["cause"] == "slow_period"
    with monkeypatch.context() as patch:
        patch.setattr(Lake, "fetched", None)  # So only the workers can have read any spans.
        assert while_a_worker_is_killed("ingest", file, "--lake", lake) == stored
        cluster.add_worker()
        assert while_a_worker_is_killed("diagnose", lake) == expected
        assert cli("incidents", lake, "--slo-tpot-ms", 200, *on_cluster, "--json").json[0]["missed"] > 0
        assert cli("requests", lake, "--id", "2-40", *on_cluster, "--json").json[0]["instance"] == "id-2"
    assert cli("report", lake, "--out", tmp_path / "report.html", "--since", "10s", *on_cluster).code == 0
    for trace in (tmp_path / "store.duckdb", lake):
        assert cli("diagnose", trace, "--json").json == expected


def test_a_cluster_or_bucket_that_is_not_there_is_named(bucket, stall_file, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(tasks, "_CONNECT_S", 0.2)
    nobody = f"tcp://127.0.0.1:{free_port()}"
    refused = cli("ingest", stall_file, "--lake", tmp_path / "lake", "--cluster", nobody)
    assert refused.code == 2 and f"cannot reach a Dask scheduler at {nobody}" in refused.err
    assert (
        "cannot write to the lake s3://no-bucket/lake" in cli("ingest", stall_file, "--lake", "s3://no-bucket/lake").err
    )


def test_collect_writes_to_a_lake_and_loses_nothing_when_killed(bucket, tmp_path):
    lake = f"{bucket}/collected"
    flags = ("collect", "--lake", lake, "--spool", tmp_path / "spool", "--grpc-port", 0, "--http-port", 0)

    def send(collector, instance):
        body = one_stall(instance=instance).write(tmp_path / f"{instance}.txt").read_bytes()
        assert requests.post(f"{collector.urls[1]}/v1/traces", body, headers={"content-type": "application/json"}).ok

    with tracekit_process(tmp_path, *flags) as collector:
        send(collector, "before-the-kill")
    with tracekit_process(tmp_path, *flags) as collector:
        wait_until(Lake.open(lake).parts, 120)
        send(collector, "after")
        assert collector.stop() == 0, collector.log.read_text()
    assert sorted(tracekit.open(lake).requests().instance) == ["after"] * 2 + ["before-the-kill"] * 2
    assert list((tmp_path / "spool").glob("*.jsonl")) == [] and len(Lake.open(lake).files(f"cache/{KIND}")) == 2
