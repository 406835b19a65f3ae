"""Records sample_traces/vllm/: one run of a real vLLM, as its own spans show it and as the plug-in's do."""

import gzip
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.real_vllm import PLUGIN, serving_vllm

_FOLDER = Path(__file__).parent.parent / "sample_traces" / "vllm"
_TRACEKIT = (sys.executable, "-m", "tracekit")


def main() -> None:
    _FOLDER.mkdir(exist_ok=True)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        command = [*_TRACEKIT, "collect", "--out", str(scratch / "collected"), "--grpc-port", "0", "--http-port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as collector:
            try:
                _drive(scratch, _http_endpoint(collector))
            finally:
                collector.terminate()
        plug_ins = b"".join(path.read_bytes() for path in (scratch / "spans").iterdir())
        (_FOLDER / "plug-in.jsonl.gz").write_bytes(gzip.compress(plug_ins))
        (_FOLDER / "own-spans.jsonl.gz").write_bytes(gzip.compress(_requests_only(scratch / "collected")))


def _http_endpoint(collector: "subprocess.Popen[str]") -> str:
    assert collector.stderr is not None
    endpoints: list[str] = []
    while len(endpoints) < 2:
        endpoints += re.findall(r" at (http://127\.0\.0\.1:\d+)", next(collector.stderr))
    return endpoints[1]


def _drive(scratch: Path, endpoint: str) -> None:
    flags = "--otlp-traces-endpoint", f"{endpoint}/v1/traces", "--max-num-batched-tokens", "8192"
    variables = {"TRACEKIT_DETAIL": "steps", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with serving_vllm(scratch, *PLUGIN, *flags, **variables) as url:
        load = [
            "load",
            "--url",
            url,
            "--scenario",
            "prefill_interference",
            "--out",
            str(scratch / "spans/client.jsonl"),
        ]
        subprocess.run([*_TRACEKIT, *load], check=True)
        time.sleep(2)  # vLLM exports in the background.


def _requests_only(folder: Path) -> bytes:
    """Its start-up spans hold this machine's paths."""
    kept = []
    for line in (line for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()):
        request = json.loads(line)
        scopes = [scope for entry in request["resourceSpans"] for scope in entry["scopeSpans"]]
        for scope in scopes:
            scope["spans"] = [span for span in scope["spans"] if span["name"] == "llm_request"]
        if any(scope["spans"] for scope in scopes):
            kept.append(json.dumps(request, separators=(",", ":")) + "\n")
    return "".join(kept).encode()


if __name__ == "__main__":
    main()
