"""A real Prometheus on loopback."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests

from tests.support.servers import free_port

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") or os.environ.get("CI")), reason="prometheus is not on the path"
)


@contextmanager
def scraping(url, folder, job_name, rule_files=()):
    port, config = free_port(), folder / "prometheus.yml"
    job = {"job_name": job_name, "static_configs": [{"targets": [url.removeprefix("http://")]}]}
    often = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config.write_text(json.dumps({"global": often, "rule_files": list(map(str, rule_files)), "scrape_configs": [job]}))
    flags = (f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}")

    def ask(path, **parameters):
        try:
            reply = requests.get(f"http://127.0.0.1:{port}/api/v1/{path}", parameters)
        except requests.ConnectionError:
            return None
        assert reply.status_code in (200, 503), reply.text
        return reply.json()["data"] if reply.ok else None

    process = subprocess.Popen(["prometheus", *flags, "--log.level=warn"])
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", ask=ask)
    finally:
        process.kill()
        process.wait()
