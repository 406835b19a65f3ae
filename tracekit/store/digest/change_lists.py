"""Reads the members of steps at detail `changes`, as docs/spans.md defines them. A steady stream costs nothing a step.

Each step depends on the one before it, and a fault spoils all up to the next full list. So this is a loop, not SQL.
"""

import json
import re
import string
from array import array
from operator import add

PIECE_COLUMNS = ("first_no", "steps", "key", "kind_no", "new_tokens", "context_tokens", "output_tokens")
"""A piece is a member that did the same in consecutive steps. `kind_no` counts prefill, decode and recompute from 1."""

_WIDTH = len(PIECE_COLUMNS)
_KIND_NOS = {"p": 1, "d": 2, "r": 3}
_DECODE = _KIND_NOS["d"]
_TEXT = re.compile(
    r"((?:-\d{1,18},)*+)"
    r"((?:\d{1,18}:\d{1,9}(?::[pdr]\d{1,9}:\d{1,3})?+,)*+)"
    r"(?:\*([0-9a-zA-Z]++)/([0-9a-zA-Z]++)/([0-9a-zA-Z]++),)?"
    r"=(\d{1,30})",
    re.ASCII,
)
_DIGITS = (string.digits + string.ascii_lowercase + string.ascii_uppercase).encode()
_COUNTS = bytes.maketrans(_DIGITS, bytes(range(len(_DIGITS))))
_SHIFTS = bytes.maketrans(_DIGITS, bytes((n >> 1 ^ -(n & 1)) % 256 for n in range(len(_DIGITS))))

_Member = tuple[int, int, int, int, int]
"""A piece's last five columns."""


class _Unreadable(Exception):
    pass


class ChangeDecoder:
    """Feed it steps in order, numbered consecutively, and `interrupt` it after the last."""

    def __init__(self) -> None:
        self.pieces = array("q")
        """Row after row of `PIECE_COLUMNS`. The caller may empty it, and `unreadable_nos`, at any time."""
        self.unreadable_nos = array("q")
        self._is_following = False
        self._leads: dict[int, int] = {}
        """By key, a member's context less the step's number, which steady decoding leaves the same."""
        self._total = 0
        """Of those keys and leads."""
        self._since_nos: dict[int, int] = {}
        """By key, the first step that is not yet in a piece, if it is not `_since_no`."""
        self._since_no = 0

    def read(self, no: int, is_next: bool, is_full: bool, text: str) -> None:
        """`is_next`: whether it is of the same process as the last step, and has the next id."""
        if not is_next:
            self.interrupt(no)
        try:
            if not (is_full or self._is_following):
                raise _Unreadable
            self._apply(no, is_full, text)
            self._is_following = True
        except _Unreadable:
            # What it has changed so far begins at this step, so none of that reaches a piece.
            self.interrupt(no)
            self.unreadable_nos.append(no)

    def interrupt(self, no: int) -> None:
        """Nothing is known from this step on."""
        self._end_all(no)
        self._leads, self._total, self._is_following = {}, 0, False

    def _apply(self, no: int, is_full: bool, text: str) -> None:
        found = _TEXT.fullmatch(_joined(text) if text.startswith("[") else text)
        if not found or (is_full and found[1]):
            raise _Unreadable
        gone, listed, *columns, total = found.groups()
        keys, spelled_out = self._read_members(no, listed) if listed else ([], [])
        gone_keys = [int(word[1:]) for word in gone.split(",")[:-1]]
        if not set(gone_keys).isdisjoint(keys):
            raise _Unreadable
        for key in self._leads.keys() - keys if is_full else gone_keys:
            if key not in self._leads:
                raise _Unreadable
            self._leave(key, no)
        rest = int(total) - sum([key + new + context + output for key, _, new, context, output in spelled_out])
        if columns[0]:
            self._read_columns(no, rest, *columns)
        elif rest != self._total + len(self._leads) * (no + 2):
            raise _Unreadable
        for member in spelled_out:
            self.pieces.extend((no, 1, *member))
            key, kind_no, new, context, output = member
            self._join(key, no + 1, context + (output if kind_no == _DECODE else new))

    def _read_members(self, no: int, listed: str) -> tuple[list[int], list[_Member]]:
        """Returns all the keys, and the members that are spelled out. Those are taken out of the streams."""
        keys, spelled_out, last_key, leads = [], [], -1, self._leads
        for word in listed[:-1].split(","):
            fields = word.split(":")
            key, context = int(fields[0]), int(fields[1])
            if key <= last_key:
                raise _Unreadable
            keys.append(last_key := key)
            if len(fields) == 2 and leads.get(key) == context - no:
                continue
            if key in leads:
                self._leave(key, no)
            if len(fields) == 2:
                self._join(key, no, context)
            else:
                spelled_out.append((key, _KIND_NOS[fields[2][0]], int(fields[2][1:]), context, int(fields[3])))
        return keys, spelled_out

    def _read_columns(self, no: int, total: int, new_text: str, output_text: str, shift_text: str) -> None:
        keys = sorted(self._leads)
        new, output = (_column(text, _COUNTS, len(keys)) for text in (new_text, output_text))
        leads = list(map(add, map(self._leads.__getitem__, keys), _column(shift_text, _SHIFTS, len(keys))))
        if not keys or min(leads) + no < 0 or total != sum(keys) + sum(leads) + len(keys) * no + sum(new) + sum(output):
            raise _Unreadable
        self._end_all(no)
        block = array("q", (no, 1, 0, _DECODE, 0, 0, 0)) * len(keys)
        for column, values in ((2, keys), (4, new), (5, [lead + no for lead in leads]), (6, output)):
            block[column::_WIDTH] = array("q", values)
        self.pieces += block
        self._leads = {key: lead + made - 1 for key, lead, made in zip(keys, leads, output, strict=True)}
        self._total, self._since_no = sum(keys) + sum(self._leads.values()), no + 1

    def _join(self, key: int, no: int, context: int) -> None:
        self._leads[key], self._since_nos[key] = context - no, no
        self._total += key + context - no

    def _leave(self, key: int, no: int) -> None:
        lead = self._leads.pop(key)
        self._total -= key + lead
        self._end(key, lead, no)

    def _end(self, key: int, lead: int, no: int) -> None:
        if (since_no := self._since_nos.pop(key, self._since_no)) < no:
            self.pieces.extend((since_no, no - since_no, key, _DECODE, 1, lead + since_no, 1))

    def _end_all(self, no: int) -> None:
        if self._since_no < no:
            for key, lead in self._leads.items():
                self._end(key, lead, no)
        self._since_nos, self._since_no = {}, no


def _joined(parts: str) -> str:
    try:
        return "".join(json.loads(parts))
    except (ValueError, TypeError, RecursionError):
        raise _Unreadable from None


def _column(text: str, values: bytes, length: int) -> list[int]:
    if len(text) not in (1, length):
        raise _Unreadable
    return array("b", text.encode().translate(values)).tolist() * (length // len(text))
