"""Step 1. The screen's scripts draw the request, and these queries give the same rows to a reader."""

from tracekit.diagnosis.checks.one_request import worst_request_query
from tracekit.present.views.page import Context
from tracekit.store.database import value


def queries(context: Context) -> None:
    request_no = context.scope.selection.request_no
    if request_no is None:
        request_no = value(context.db, context.scope.narrow(worst_request_query("chosen")))
    if request_no is not None:
        context.page.queries += [
            f"FROM waterfall({request_no}) ORDER BY start_ns",
            f"FROM tokens WHERE request_no = {request_no} ORDER BY token_no",
            f"FROM ledger WHERE request_no = {request_no}",
        ]
