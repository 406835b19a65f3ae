"""The names in a finding's card, as links into the screen."""

import json

from markupsafe import Markup

from tracekit.diagnosis.facts import Group
from tracekit.present.results import Finding
from tracekit.present.views.answer import Links
from tracekit.present.views.markup import link, request_link
from tracekit.store.database import Connection, rows, value

_MOST_VICTIMS = 2


def window_action(start_ns: int, end_ns: int, origin_ns: int) -> str:
    return f"window:{(start_ns - origin_ns) // 1000 / 1e6}:{(end_ns - origin_ns) // 1000 / 1e6}"


class ScreenLinks(Links):
    """`diagnosed` may be of a part of what is `shown`, and number its requests in its own way."""

    def __init__(self, shown: Connection, diagnosed: Connection) -> None:
        self._shown, self._diagnosed = shown, diagnosed

    def request(self, request_id: str) -> Markup:
        """Of several with this id, the one most to blame."""
        query = "SELECT arg_max(request_no, stalled_ns + delayed_ns) FROM _listing WHERE request_id = ?"
        return self._to_request(request_id, value(self._shown, query, request_id))

    def victims(self, finding: Finding) -> list[Markup]:
        """Those that it cost most, but for any that brought it on themselves."""
        query = """
            SELECT request_id, span_id FROM _charges JOIN _requests USING (request_no)
            WHERE cause = ? AND NOT list_contains(?::VARCHAR[], request_id) AND request_no NOT IN (
                SELECT request_no FROM _all_labels WHERE attribute = ? AND value = ?
            )
            GROUP BY request_no, request_id, span_id ORDER BY sum(ns) DESC, request_no LIMIT ?
        """
        label = next(((group.attribute, group.value) for group in finding.culprit_groups), (None, None))
        number = "SELECT request_no FROM _listing WHERE request_id = ? AND span_id = ?"
        return [
            self._to_request(one["request_id"], value(self._shown, number, *one.values()))
            for one in rows(self._diagnosed, query, finding.cause, finding.culprits, *label, _MOST_VICTIMS)
        ]

    def instance(self, instance: str, name: str) -> Markup:
        return link(f"instance:{instance}", name)

    def period(self, start_ns: int, end_ns: int) -> Markup:
        action = window_action(start_ns, end_ns, value(self._shown, "FROM _origin"))
        return link(action, super().period(start_ns, end_ns))

    def group(self, group: Group) -> Markup:
        return link(f"label:{json.dumps([group.attribute, group.value])}", super().group(group))

    def _to_request(self, request_id: str, request_no: int | None) -> Markup:
        return super().request(request_id) if request_no is None else request_link(request_no, request_id)
