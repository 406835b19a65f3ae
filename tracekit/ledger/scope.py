"""A selection of requests. It limits what is read, and whatever is found is about it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracekit.errors import TracekitError
from tracekit.store.database import Connection, run_script, value

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(frozen=True)
class Scope:
    """It holds names, not what they stand for, so that it also fits a trace that has grown."""

    places: tuple[str, ...] = ()
    """Ids, pods or hosts."""
    since_ns: int | None = None
    until_ns: int | None = None
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """A request must have one of the values of each."""
    request_id: str | None = None

    def apply(self, db: Connection) -> None:
        """Defines `_picked` in this connection. That reads nothing yet, but for labels."""
        variables = {
            "places": list(self.places) or None,
            "since_ns": self.since_ns,
            "until_ns": self.until_ns,
            "labels": [{"attribute": name, "value": one} for name, values in self.labels.items() for one in values],
            "request_nos": None,
        }
        for name, setting in variables.items():
            db.execute(f"SET VARIABLE {name} = ?", [setting])
        run_script(db, __package__, "selection")
        if self.labels:
            run_script(db, __package__, "labelled")

    def pick_request(self, db: Connection) -> None:
        """After `apply`, which leaves `request_id` aside."""
        if self.request_id is not None:
            db.execute("SET VARIABLE request_nos = ?", [find_requests(db, self.request_id)])


def count_bystanders(db: Connection) -> int:
    """The requests that shared the selection's instances and time, and that its labels leave out."""
    return int(value(db, "SELECT count(*) FROM _bystanders"))


def spellings(request_id: str) -> tuple[str, str, str]:
    """What a user typed, as a request's id, a span's and a trace's."""
    hex_id = request_id.strip().lower()
    if traceparent := _TRACEPARENT.fullmatch(hex_id):
        hex_id = traceparent[1]
    # Jaeger shows a trace id without its leading zeros.
    return request_id, hex_id, hex_id.zfill(32) if len(hex_id) >= 16 else hex_id


def find_requests(db: Connection, request_id: str) -> list[int]:
    """Ids can repeat, and a trace can hold several requests, so this may find several; a span id finds one."""
    ids = spellings(request_id)
    query = "SELECT list(request_no ORDER BY request_no) FROM {} WHERE request_id = ? OR span_id = ? OR trace_id = ?"
    if found := value(db, query.format("_picked"), *ids):
        return list(found)
    if value(db, query.format("_all_requests ANTI JOIN _warm_ups USING (request_no)"), *ids):
        raise TracekitError(f"the request {request_id!r} is in the trace, but outside the selection")
    example = value(db, "SELECT arg_min(request_id, request_no) FROM _picked")
    raise TracekitError(
        f"no request has the id {request_id!r}, as its own, its span's or its trace's; "
        f"ids in this trace look like {example!r}"
    )
