"""Leaves out one record of another tool's that cannot be converted, and says which field was at fault."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Note = Callable[[str], None]
"""Is told of each fault."""


class Unusable(Exception):
    """A record lacks what is needed. The message is for the user."""


@contextmanager
def leaving_out(kind: str, record: Any, note: Note, where: str = "") -> Iterator[None]:
    """`kind` is one of those in fields.py, and `where` the record's place in a larger one."""
    try:
        yield
    except Unusable as error:
        note(str(error))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        from tracekit.formats.fields import first_fault  # Slow to import.

        vague = (
            f"has no {error.args[0]!r:.80}" if isinstance(error, KeyError) else "has a time or tag that cannot be read"
        )
        fault = first_fault(kind, record, where) or f"{where or 'it'} {vague}"
        note(f"in this {kind}, {fault}")
