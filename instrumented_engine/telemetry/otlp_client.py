"""One attempt to send an export request, over gRPC or HTTP, judged as the OTLP specification says.

The SDK's exporters take only its own span objects, give up after seconds, and ignore a partial success.
"""

import gzip
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import grpc
import requests
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.retries import Refused, Unavailable, root_cause, seconds_to_wait

MAX_REQUEST_BYTES = 4 * 2**20 - 2**16
"""gRPC servers take 4 MiB by default."""

_EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_HTTP_RETRYABLE = {429, 502, 503, 504}
_GRPC_RETRYABLE = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}


class Receipt(NamedTuple):
    rejected_spans: int
    message: str
    """With none rejected, a warning."""


class Client(Protocol):
    def send(self, request: bytes) -> Receipt:
        """Raises `Unavailable` if it is worth trying again, and otherwise `Refused`."""


def connect(settings: OtlpSettings) -> Client:
    return _GrpcClient(settings) if settings.protocol == "grpc" else _HttpClient(settings)


class _HttpClient:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        self._session = requests.Session()
        encoding = {"content-encoding": "gzip"} if settings.gzip else {}
        self._session.headers.update({**settings.headers, **encoding, "content-type": "application/x-protobuf"})
        if settings.client_certificate:
            self._session.cert = (settings.client_certificate, settings.client_key or settings.client_certificate)

    def send(self, request: bytes) -> Receipt:
        settings = self._settings
        body = gzip.compress(request, compresslevel=4) if settings.gzip else request
        try:
            response = self._session.post(
                settings.url,
                body,
                timeout=settings.timeout_s,
                verify=settings.certificate or True,
                allow_redirects=False,  # The headers are for this host alone.
            )
        except requests.RequestException as error:
            cause = root_cause(error)
            if "WRONG_VERSION_NUMBER" in cause:
                raise Refused("no TLS at that address; start the endpoint with http://") from error
            if cause.startswith("\0"):
                raise Refused("an answer in HTTP/2; set the protocol to grpc") from error
            raise Unavailable(cause) from error
        if 200 <= response.status_code < 300:
            if response.headers.get("content-type", "").startswith("text/html"):
                raise Refused("it answered with a web page, so this is not its OTLP endpoint")
            return _receipt(response.content)
        reason = f"HTTP {response.status_code} {_error_text(response)}".strip()
        if response.status_code in _HTTP_RETRYABLE:
            raise Unavailable(reason, seconds_to_wait(response.headers.get("retry-after", "")))
        raise Refused(reason)


class _GrpcClient:
    def __init__(self, settings: OtlpSettings) -> None:
        self._settings = settings
        url = urlsplit(settings.url)
        target = url.netloc.rpartition("@")[2] or settings.url
        # Left alone, gRPC may wait two minutes before it looks for a server that has returned.
        options = [("grpc.max_reconnect_backoff_ms", 2000)]
        compression = grpc.Compression.Gzip if settings.gzip else None
        if url.scheme == "https":
            files = (settings.certificate, settings.client_key, settings.client_certificate)
            credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
            self._channel = grpc.secure_channel(target, credentials, options, compression)
        else:
            self._channel = grpc.insecure_channel(target, options, compression)
        self._export = self._channel.unary_unary(_EXPORT_METHOD)

    def send(self, request: bytes) -> Receipt:
        try:
            return _receipt(self._export(request, self._settings.timeout_s, tuple(self._settings.headers.items())))
        except grpc.RpcError as error:
            code, wait_s = error.code().name, _retry_delay_s(dict(error.trailing_metadata() or ()))
            reason = f"gRPC {code} {(error.details() or '')[:300]}".strip()
            if code in _GRPC_RETRYABLE or (code == "RESOURCE_EXHAUSTED" and wait_s is not None):
                raise Unavailable(reason, wait_s or 0) from error
            raise Refused(reason) from error


def _receipt(body: bytes) -> Receipt:
    try:
        partial = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:  # Some backends say yes in JSON.
        return Receipt(0, "")
    return Receipt(partial.rejected_spans, partial.error_message)


def _error_text(response: requests.Response) -> str:
    with suppress(DecodeError):
        if "protobuf" in response.headers.get("content-type", ""):
            return str(Status.FromString(response.content).message)[:300]
    return " ".join(response.text.split())[:300]


def _retry_delay_s(trailers: dict[str, bytes]) -> float | None:
    info = RetryInfo()
    with suppress(DecodeError):
        for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            if detail.Unpack(info):
                return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None
