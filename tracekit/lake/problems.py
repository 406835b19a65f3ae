"""The damage that files had when they went into a lake. It is kept, since their spans cannot show it."""

import json
from contextlib import suppress

from tracekit.lake.layout import PROBLEMS, short_hash
from tracekit.lake.place import Lake
from tracekit.store.database import Connection, rows


def store_problems(db: Connection, lake: Lake, paths: list[str]) -> list[str]:
    """Those of `store`, whose lines it returns. Of `paths`, one that was still being written may be whole now."""
    found = {problem["path"]: problem for problem in rows(db, "FROM store.file_problems ORDER BY path")}
    for path, problem in found.items():
        lake.write(_file_for(path), json.dumps(problem).encode())
    lake.remove(_file_for(path) for path in paths if path not in found)
    return [line for problem in found.values() for line in problem["problem"].splitlines()]


def load_problems(db: Connection, lake: Lake) -> None:
    """Those that may have cost spans of the resources in `store`, or of any."""

    def read(file: str) -> list[object] | None:
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            problem = json.loads(lake.read(file))
            return [problem["path"], problem["resource_ids"], problem["problem"]]
        return None

    insert = """
        INSERT INTO store.file_problems SELECT $1, $2::UBIGINT[] AS ids, $3
        WHERE ids = [] OR list_has_any(ids, (SELECT list(resource_id) FROM store.resources))
    """
    for values in filter(None, lake.each(read, lake.files(PROBLEMS))):
        db.execute(insert, values)


def _file_for(path: str) -> str:
    return f"{PROBLEMS}/{short_hash(path)}.json"
