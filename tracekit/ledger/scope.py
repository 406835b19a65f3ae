"""A selection of requests. It limits what is read, and whatever is found is about it."""

from dataclasses import asdict, dataclass, replace

from tracekit.errors import TracekitError
from tracekit.store.database import Connection, run_script, value

_MAX_OFFSET_S = 1e9


@dataclass(frozen=True)
class Scope:
    instance: str | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    request_nos: list[int] | None = None

    def narrowed(
        self, db: Connection, run: str, instance: str | None, since_s: float | None, until_s: float | None
    ) -> "Scope":
        """What is not given stays as it was. The window is in seconds from the run's first arrival."""
        known = value(db, "SELECT list(instance ORDER BY instance) FROM _instances")
        if instance is not None and instance not in known:
            raise TracekitError(f"run {run!r} has no instance {instance!r}; it has {', '.join(known)}")
        return replace(
            self,
            instance=self.instance if instance is None else instance,
            since_ns=self.since_ns if since_s is None else _moment_ns(db, since_s),
            until_ns=self.until_ns if until_s is None else _moment_ns(db, until_s),
        )

    def apply(self, db: Connection) -> None:
        """Defines `_picked` in this connection. That reads nothing yet."""
        for name, setting in asdict(self).items():
            db.execute(f"SET VARIABLE {name} = ?", [setting])
        run_script(db, __package__, "selection")


def require_requests(db: Connection) -> None:
    if not value(db, "SELECT count(*) FROM _picked"):
        last_s = value(db, "SELECT (max(start_ns) - min(start_ns)) / 1e9 FROM _all_requests")
        raise TracekitError(f"the selection holds no request; arrivals run from 0 to {last_s:.2f} s")


def find_requests(db: Connection, request_id: str) -> list[int]:
    """Ids can repeat, so this may find several; a span id finds one."""
    query = "SELECT list(request_no ORDER BY request_no) FROM _picked WHERE ? IN (request_id, span_id)"
    if not (found := value(db, query, request_id)):
        example = value(db, "SELECT arg_min(request_id, request_no) FROM _picked")
        raise TracekitError(f"no request has the id {request_id!r}; ids in this trace look like {example!r}")
    return list(found)


def _moment_ns(db: Connection, offset_s: float) -> int:
    if not abs(offset_s) < _MAX_OFFSET_S:
        raise TracekitError(f"a window is in seconds from the run's first arrival, not {offset_s}")
    return int(value(db, "FROM _origin")) + round(offset_s * 1e9)
