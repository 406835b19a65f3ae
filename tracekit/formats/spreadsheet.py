"""CSV in which text stays text."""

import os
from typing import TYPE_CHECKING

from tracekit.errors import TracekitError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_START = r"\s*[=+\-@]|[\t\r]"


def write_csv(frame: "pd.DataFrame", path: str | os.PathLike[str]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts: pd.DataFrame = frame.select_dtypes("str")
    guarded = {name: texts[name].astype(object).replace(f"^(?={_FORMULA_START})", "'", regex=True) for name in texts}
    try:
        frame.assign(**guarded).to_csv(path, index=False)
    except OSError as error:
        raise TracekitError(f"cannot write {path}: {error.strerror or error}") from error


def as_text_sql(column: str) -> str:
    """The same guard, as an expression over a column of text."""
    return f"""if(regexp_matches("{column}", '^({_FORMULA_START})'), '''' || "{column}", "{column}")"""
