"""`tracekit pull`: a window from the backend that holds it, as a file. A backend is one file, listed here."""

from tracekit.errors import TracekitError
from tracekit.present.numbers import series
from tracekit.transport.pull import clickhouse, jaeger, prometheus, tempo
from tracekit.transport.pull.backend import Backend
from tracekit.transport.pull.client import Client, Refusal

BACKENDS = (jaeger.BACKEND, tempo.BACKEND, clickhouse.BACKEND, prometheus.BACKEND)


def backend_at(client: Client, name: str | None) -> Backend:
    """The one of that name, or else the first that recognizes the server."""
    names = [backend.name for backend in BACKENDS]
    if name is not None:
        if name.lower() not in names:
            raise TracekitError(f"--backend must be one of {', '.join(names)}, not {name!r}")
        return BACKENDS[names.index(name.lower())]
    refusals = []
    for backend in BACKENDS:
        try:
            if backend.recognizes(client):
                return backend
        except Refusal as refusal:  # A gateway may let only its own backend's paths through.
            refusals.append(refusal)
    raise next(
        (refusal for refusal in refusals if refusal.is_about_access),
        TracekitError(
            f"{client.name} is none of {series(backend.title for backend in BACKENDS)}, by its answers: give the "
            "address of the query API, such as Jaeger's port 16686, Tempo's 3200 or ClickHouse's 8123"
        ),
    )
