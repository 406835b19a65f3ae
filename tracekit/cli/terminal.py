"""Writing to the terminal. Ids and names come from traces, so they are never read as markup or escapes."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

# Control characters, Unicode's line breaks, and whatever changes the direction of the text that follows.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_PIPED_WIDTH = 120


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text), style=style)


def say(text: str = "", style: str = "", indent: int = 0) -> None:
    console().print(Padding(plain(text, style), (0, 0, 0, indent), expand=False) if indent else plain(text, style))


def show_command(command: str) -> None:
    """Unwrapped, so that it can be copied."""
    console().print(plain(f"  {command}", "cyan"), soft_wrap=True)


def heading(text: str) -> None:
    say()
    say(text, "bold")


def warn(text: str) -> None:
    print(plain(text).plain, file=sys.stderr)


class WarningHandler(logging.Handler):
    """Warnings quote names from files too."""

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).split("\n") if record.exc_info else [self.format(record)]:
            warn(line)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def show_table(headers: Sequence[str], body: Iterable[Sequence[str | Text]], *, left: Sequence[int] = (0,)) -> None:
    """Columns are right-aligned, except those listed in `left`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, show_header=any(headers))
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index in left else "right", overflow="fold")
    for cells in body:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
    screen = console()
    with screen.capture() as drawn:
        screen.print(table)
    # Cells are padded to the full width, which would wrap when pasted or piped.
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def show_list(title: str, items: list[str]) -> None:
    if items:
        heading(title)
        show_table(["", ""], (("-", item) for item in items), left=(0, 1))
