"""Claims a port, and says in one line why when it cannot."""

import ipaddress
import socket

from tracekit.errors import TracekitError

LOOPBACK = "127.0.0.1"


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening, so that clients are turned away rather than left waiting. Port 0 takes any free one."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        raise TracekitError(f"cannot listen on {address(host, port)}: {getattr(error, 'strerror', error)}") from error
    return listener


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(listener: socket.socket) -> str:
    return f"http://{address(*listener.getsockname()[:2])}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
