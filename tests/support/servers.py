"""Real tracekit processes, and small stand-ins for other people's servers. All are on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.waiting import wait_until


@contextmanager
def tracekit_process(folder, *arguments, **variables):
    """Yields once it has said where it listens. `stop` sends SIGTERM and returns the exit code."""
    log = folder / f"{arguments[0]}-{len(list(folder.glob('*.log')))}.log"
    command = [sys.executable, "-m", "tracekit", *map(str, arguments)]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.findall(r" at (http://127\.0\.0\.1:\d+)", log.read_text())

    def stop():
        process.terminate()
        return process.wait(60)

    try:
        urls = wait_until(announced, 120)
        yield SimpleNamespace(url=urls[0], urls=urls, process=process, stop=stop, log=log)
    finally:
        process.kill()
        process.wait()


def serving(folder, *flags, **variables):
    model = ("--model", "tiny-random", "--device", "cpu", "--dtype", "float32", "--num-blocks", 1024)
    return tracekit_process(folder, "serve", "--port", 0, *model, *flags, **variables)


@contextmanager
def collecting(folder, *flags, ports=(0, 0)):
    arguments = ("--out", folder / "collected", "--grpc-port", ports[0], "--http-port", ports[1], *flags)
    with tracekit_process(folder, "collect", *arguments) as collector:
        collector.folder = folder / "collected"
        collector.endpoints = dict(zip(("grpc", "http/protobuf"), collector.urls, strict=True))
        yield collector


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def http_stand_in(answer, tls=None):
    """`answer(request)` returns a status, headers, and bytes or an iterable of them."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
            status, headers, pieces = answer(requests[-1])
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            if isinstance(pieces, bytes):
                self.send_header("content-length", len(pieces))
            self.end_headers()
            for piece in [pieces] if isinstance(pieces, bytes) else pieces:
                self.wfile.write(piece)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
