"""Where and how to send OTLP, from the standard `OTEL_*` variables."""

import math
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

from instrumented_engine.errors import EngineError

_PROTOCOLS = ("grpc", "http/protobuf")
_GRPC_PORT = 4317
# Not in the specification, but Python's exporter takes them, and vLLM's guide uses the first.
_GRPC_SCHEMES = {"grpc": "http", "grpcs": "https", "tls": "https"}
# gRPC's own ways to name a server, which it is handed unchanged.
_GRPC_TARGET = re.compile(r"(dns|unix|unix-abstract|ipv4|ipv6):(?!\d+$|//[^/]).+")
_HEADER_NAME = re.compile(r"[0-9a-z_.-]+")
# The specification counts in milliseconds and Python's SDK in seconds. Nobody means so few milliseconds.
_LEAST_TIMEOUT_MS = 100


@dataclass(frozen=True, kw_only=True)
class OtlpSettings:
    url: str
    protocol: str
    headers: dict[str, str] = field(repr=False)
    gzip: bool
    timeout_s: float
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @property
    def name(self) -> str:
        """The URL without any password or query, for messages."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.netloc else self.url

    @classmethod
    def from_environment(cls) -> Self | None:
        """None if no endpoint is set, or exporting is switched off."""
        return None if _is_off() or not _variable("ENDPOINT") else cls.resolve()

    @classmethod
    def inside_vllm(cls, flag: str | None) -> Self | None:
        """vLLM's flag, or the variable that it stands for, is gRPC unless told otherwise, and has no TLS by default."""
        endpoint = (flag or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "")).strip()
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "").strip() if flag else _variable("PROTOCOL")
        if _is_off() or not endpoint:
            return cls.from_environment()
        protocol = protocol or ("http/protobuf" if endpoint.endswith("/v1/traces") else "grpc")
        if not (protocol == "grpc" and _GRPC_TARGET.fullmatch(endpoint)):
            endpoint = _split(endpoint if "://" in endpoint else f"http://{endpoint}").geturl()
        return cls._with_variables(endpoint, protocol, {}, inherits_headers=True)

    @classmethod
    def resolve(
        cls, endpoint: str | None = None, protocol: str | None = None, headers: Mapping[str, str] | None = None
    ) -> Self:
        """The arguments take the place of their variables. Headers in the environment go only to its endpoint."""
        is_whole_url = not endpoint and bool(os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        parts = _split(given := endpoint or _variable("ENDPOINT"))
        is_elsewhere = bool(_variable("ENDPOINT")) and parts.netloc != _split(_variable("ENDPOINT")).netloc
        looks_like_grpc = parts.port == _GRPC_PORT or urlsplit(given).scheme in _GRPC_SCHEMES
        protocol = protocol or _variable("PROTOCOL") or ("grpc" if looks_like_grpc else "http/protobuf")
        if protocol != "grpc" and not is_whole_url and not (endpoint and parts.path.strip("/")):
            parts = parts._replace(path=f"{parts.path.rstrip('/')}/v1/traces")
        return cls._with_variables(parts.geturl(), protocol, headers or {}, inherits_headers=not is_elsewhere)

    @classmethod
    def _with_variables(cls, url: str, protocol: str, headers: Mapping[str, str], *, inherits_headers: bool) -> Self:
        if protocol not in _PROTOCOLS:
            raise EngineError(f"the OTLP protocol must be {' or '.join(_PROTOCOLS)}, not {protocol!r}")
        if (compression := _variable("COMPRESSION").lower() or "none") not in ("gzip", "none"):
            raise EngineError(f"OTEL_EXPORTER_OTLP_COMPRESSION must be gzip or none, not {compression!r}")
        pairs = filter(str.strip, _variable("HEADERS").split(",")) if inherits_headers else []
        inherited = {unquote(name): unquote(text) for name, text in parse_headers(list(pairs)).items()}
        settings = cls(
            url=url,
            protocol=protocol,
            headers=parse_headers([f"{name}={text}" for name, text in {**inherited, **headers}.items()]),
            gzip=compression == "gzip",
            timeout_s=_timeout_s(),
            certificate=_variable("CERTIFICATE") or None,
            client_certificate=_variable("CLIENT_CERTIFICATE") or None,
            client_key=_variable("CLIENT_KEY") or None,
        )
        settings._check_certificates()
        return settings

    def _check_certificates(self) -> None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if self.certificate:
                context.load_verify_locations(self.certificate)
            if self.client_certificate:
                context.load_cert_chain(self.client_certificate, self.client_key)
        except OSError as error:
            files = ", ".join(filter(None, (self.certificate, self.client_certificate, self.client_key)))
            raise EngineError(f"cannot use the OTLP certificates ({files}): {error.strerror}") from error


def parse_headers(pairs: list[str]) -> dict[str, str]:
    """From `name=value`. Errors never quote a value, which is often a secret."""
    headers = {}
    for number, pair in enumerate(pairs, start=1):
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name.lower()) and text.isascii() and text.isprintable()):
            raise EngineError(f"header {number} is not of the form name=value, in printable ASCII")
        headers[name.lower()] = text
    return headers


def _is_off() -> bool:
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").replace(" ", "").lower().split(",")
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or "otlp" not in exporters


def _variable(name: str) -> str:
    specific, general = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
    return specific or general


def _split(endpoint: str) -> SplitResult:
    if "://" not in endpoint:
        endpoint = f"{'http' if _variable('INSECURE').lower() == 'true' else 'https'}://{endpoint}"
    try:
        parts = urlsplit(endpoint)
        parts = parts._replace(scheme=_GRPC_SCHEMES.get(parts.scheme, parts.scheme))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise EngineError(f"an OTLP endpoint looks like http://127.0.0.1:4318, not {endpoint.rpartition('@')[2]!r}")


def _timeout_s() -> float:
    text = _variable("TIMEOUT") or "10000"
    try:
        if 0 < (number := float(text)) < math.inf:
            return number if number < _LEAST_TIMEOUT_MS else number / 1000
    except ValueError:
        pass
    raise EngineError(f"OTEL_EXPORTER_OTLP_TIMEOUT must be a number of milliseconds, not {text!r}")
