"""The trace's rows as compressed columns, which scripts/pack.js reads."""

import base64
import gzip
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from tracekit.diagnosis.checks.one_request import worst_first_query
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, quote, run_script, script, value

Tables = dict[str, pd.DataFrame]

_SQL = f"{__package__}.sql"
_MOST_STEPS = 250_000
_MOST_LABELS = 30
_MOST_CULPRITS = 100
_IDS = ("request_id", "trace_id", "span_id")
# Some columns exist only where steps are recorded. These give them, and no row.
_BLANKS = {
    "states": "SELECT NULL::BOOLEAN AS has_hole",
    "steps": """
        SELECT step_id, prompt_tokens, decode_seqs, num_waiting, wait_reason, has_successor, false AS is_batch
        FROM _steps
    """,
    "shares": "SELECT new_tokens FROM _prompt_shares",
}


class Window(NamedTuple):
    instances: list[str]
    since_ns: int
    until_ns: int


class Packer:
    """Make it after the search for incidents, whose tables it reads."""

    def __init__(self, db: Connection, targets: Targets, hurt_in_incidents: list[int]) -> None:
        self.db, self._table = db, f"_listing_{abs(hash(repr(targets)))}"
        self.origin_ns: int = value(db, "FROM _origin")
        _unite_methods(db)
        db.execute(f"CREATE OR REPLACE TEMP VIEW _worst_first AS {worst_first_query('requests')}")
        # As text: DuckDB takes a list one object at a time.
        db.execute("SET VARIABLE hurt_in_incidents = ?::VARCHAR::BIGINT[]", [json.dumps(hurt_in_incidents)])
        run_script(db, _SQL, "listing")
        db.execute(f"DROP TABLE IF EXISTS {self._table}; ALTER TABLE _new_listing RENAME TO {self._table}")
        self.take_turn()
        self.num_requests: int = value(db, "SELECT count(*) FROM _listing WHERE is_selected")
        query = """
            SELECT attribute FROM _listed_labels GROUP BY attribute
            ORDER BY starts_with(attribute, 'gen_ai.request.'), count(*) DESC, attribute LIMIT ?
        """
        self.label_names = [name for (name,) in db.execute(query, [_MOST_LABELS]).fetchall()]

    def take_turn(self) -> None:
        """Two walks of one trace share its connection, but who was hurt depends on each one's targets."""
        self.db.execute(f"CREATE OR REPLACE TEMP VIEW _listing AS FROM {self._table}")

    def requests(self, picks: str) -> pd.DataFrame:
        """`picks` is a query for `request_no`, how many requests each stands for as `weight`, and `is_listed`."""
        ids = ", ".join(f"if(is_listed, {name}, NULL) AS {name}" for name in _IDS)
        labels = "".join(
            f", any_value(value) FILTER (attribute = {quote(name)}) AS label_{index}"
            for index, name in enumerate(self.label_names)
        )
        return self.db.execute(f"""
            WITH
                picks AS MATERIALIZED ({picks}),
                labels AS (SELECT request_no {labels} FROM _listed_labels SEMI JOIN picks USING (request_no) GROUP BY 1)
            SELECT * EXCLUDE (is_listed, is_selected) REPLACE ({ids}, if(is_selected, weight, 0) AS weight)
            FROM _listing JOIN picks USING (request_no) LEFT JOIN labels USING (request_no) ORDER BY request_no
        """).df()

    def sample(self, kept: str, most: int) -> str:
        """Picks: the requests of the query `kept`, and up to `most` of the others, each standing for those left out."""
        return f"""
            WITH
                kept AS MATERIALIZED ({kept}),
                others AS (SELECT request_no FROM _listing ANTI JOIN kept USING (request_no) WHERE is_selected),
                sampled AS (FROM others ORDER BY hash(request_no) LIMIT {most})
            SELECT DISTINCT request_no, 1::DOUBLE AS weight, true AS is_kept FROM kept
            UNION ALL SELECT request_no, (SELECT count(*) FROM others) / count(*) OVER (), false FROM sampled
        """

    def details(self, requests: str, periods: str) -> Tables:
        """The queries give `request_no`, and `instance`, `since_ns` and `until_ns`, which must not overlap."""
        self.db.execute(f"""
            CREATE OR REPLACE TEMP TABLE _detailed AS {requests};
            CREATE OR REPLACE TEMP TABLE _detailed_periods AS {periods}
        """)
        # As constants, these let DuckDB skip the rest of a long trace.
        since_ns, until_ns = value(self.db, "SELECT (min(since_ns), max(until_ns)) FROM _detailed_periods")
        self.db.execute(f"""
            CREATE OR REPLACE TEMP TABLE _detailed_steps AS
            SELECT step.*, 1 AS num_steps
            FROM (FROM _shown_steps WHERE end_ns >= {since_ns or 0} AND start_ns <= {until_ns or 0}) AS step
            ASOF JOIN _detailed_periods AS period ON period.instance = step.instance AND end_ns >= since_ns
            WHERE start_ns <= until_ns
        """)
        if value(self.db, "SELECT count(*) FROM _detailed_steps") > _MOST_STEPS:
            run_script(self.db, _SQL, "merged_steps")
        queries = re.findall(r"^-- (\w+)\n(.*?);$", script(_SQL, "details"), re.DOTALL | re.MULTILINE)
        return {name: self.db.execute(query).df() for name, query in queries}

    def of_request(self, request_no: int) -> Tables:
        """Its whole life, and those whose prompts or preemptions it met."""
        own = f"FROM _listing WHERE request_no = {request_no}"
        tables = self.details(f"SELECT request_no {own}", lives(own))
        met = f"""
            SELECT request_no FROM _shown_shares SEMI JOIN _detailed_steps USING (step_no)
            GROUP BY request_no ORDER BY sum(share_ns) DESC LIMIT {_MOST_CULPRITS}
        """
        return self._with_requests(tables, f"({met}) UNION FROM _detailed")

    def of_window(self, window: Window) -> Tables:
        """All that ran on some instances in a short time."""
        instances = f"[{', '.join(map(quote, window.instances))}]::VARCHAR[]"
        requests = f"""
            SELECT request_no FROM _listing WHERE end_ns >= {window.since_ns} AND start_ns <= {window.until_ns}
                AND list_has_any({instances}, [instance, last_instance])
        """
        periods = (
            f"SELECT unnest({instances}) AS instance, {window.since_ns} AS since_ns, {window.until_ns} AS until_ns"
        )
        return self._with_requests(self.details(requests, periods), "FROM _detailed")

    def _with_requests(self, tables: Tables, requests: str) -> Tables:
        displacers = tables["preemptions"].by_request.dropna()
        requests += f" UNION SELECT unnest({as_list(displacers)})"
        return {"requests": self.requests(f"SELECT *, 1 AS weight, true AS is_listed FROM ({requests})"), **tables}

    def encoded(self, tables: Tables) -> str:
        text = ",".join(f"{json.dumps(name)}:{{{','.join(self._columns(rows))}}}" for name, rows in tables.items())
        return base64.b64encode(gzip.compress(f"{{{text}}}".encode(), compresslevel=5, mtime=0)).decode()

    def _columns(self, rows: pd.DataFrame) -> Iterable[str]:
        """Times become microseconds. A column that mostly rises is kept as its differences, which compress better."""
        for name in map(str, rows.columns):
            column = rows[name]
            if name in ("start_ns", "end_ns"):
                column = (column - self.origin_ns) // 1000
                if name == "end_ns":
                    column -= (rows.start_ns - self.origin_ns) // 1000
            elif name.endswith("_ns"):
                column = (column.astype("Float64") / 1000).round().astype("Int64")
            if (name == "start_ns" or name.endswith("_no")) and not column.hasnans:
                name, column = f"+{name}", column - column.shift(fill_value=0)
            yield f"{json.dumps(name)}:{column.to_json(orient='records', double_precision=3)}"


def _unite_methods(db: Connection) -> None:
    methods = value(db, "SELECT list(DISTINCT method) FROM _scoped_instances")
    for method in methods:
        run_script(db, _SQL, method)
    for name, blank in _BLANKS.items():
        parts = [*(f"FROM _{method}_shown_{name}" for method in methods), f"{blank} WHERE false"]
        db.execute(f"CREATE OR REPLACE TEMP VIEW _shown_{name} AS {' UNION ALL BY NAME '.join(parts)}")


def lives(requests: str) -> str:
    """The periods in which any of these rows of `_listing` was open, on each instance that held it."""
    return f"""
        WITH
            stays AS (SELECT unnest([instance, last_instance]) AS instance, start_ns, end_ns FROM ({requests})),
            marked AS (
                SELECT *, (start_ns <= max(end_ns) OVER (so_far ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING))
                    IS NOT TRUE AS is_first
                FROM stays WHERE instance IS NOT NULL WINDOW so_far AS (PARTITION BY instance ORDER BY start_ns, end_ns)
            ),
            parted AS (SELECT *, sum(is_first::INT) OVER (PARTITION BY instance ORDER BY start_ns) AS part FROM marked)
        SELECT instance, min(start_ns) AS since_ns, max(end_ns) AS until_ns FROM parted GROUP BY instance, part
    """


def as_list(numbers: Iterable[int]) -> str:
    return f"{sorted(map(int, numbers))}::BIGINT[]"
