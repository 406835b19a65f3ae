"""A step's members at detail `changes`: only what differs from steady decoding. docs/spans.md defines the text."""

import string
from collections.abc import Sequence

from instrumented_engine.records import Step

_FULL_LIST_INTERVAL_NS = 2_000_000_000
_DIGITS = string.digits + string.ascii_lowercase + string.ascii_uppercase
# Some backends cut longer text.
_MAX_CHARACTERS = 2000
# A word for one member is about as long as this many members' entries in the columns.
_MEMBERS_PER_WORD = 8


class ChangeEncoder:
    """Feed it one worker's steps in order."""

    def __init__(self) -> None:
        self._expected: dict[int, int] = {}
        """By key, the context that each member of the last step will have if it goes on decoding."""
        self._next_step_id: int | None = None
        self._listed_ns = 0

    def start_afresh(self) -> None:
        """The next step will list all its members, so that it can be read without those before it."""
        self._next_step_id = None

    def attributes(self, step: Step) -> dict[str, str | list[str]]:
        is_full = (
            step.step_id != self._next_step_id
            or step.end_ns - self._listed_ns > _FULL_LIST_INTERVAL_NS
            or self._expected.keys().isdisjoint(step.keys)
        )
        if is_full:
            self._expected, self._listed_ns = {}, step.start_ns
        self._next_step_id = step.step_id + 1
        text = ",".join(self._words(step))
        parts = [text[at : at + _MAX_CHARACTERS] for at in range(0, len(text), _MAX_CHARACTERS)]
        return {"tracekit.step.members" if is_full else "tracekit.step.changes": parts if len(parts) > 1 else text}

    def _words(self, step: Step) -> list[str]:
        fields = step.keys, step.kinds, step.new_tokens, step.context_tokens, step.output_tokens
        members = sorted(zip(*fields, strict=True))
        expected = self._expected
        self._expected = {
            key: context + (output if kind == "decode" else new) for key, kind, new, context, output in members
        }
        num_unsteady = sum(kind == "decode" and not new == output == 1 for _, kind, new, _, output in members)
        has_columns = num_unsteady * _MEMBERS_PER_WORD > len(members)
        words = [f"-{key}" for key in sorted(expected.keys() - self._expected.keys())]
        rows = []
        for key, kind, new, context, output in members:
            if kind != "decode" or not (max(new, output) < len(_DIGITS) if has_columns else new == output == 1):
                words.append(f"{key}:{context}:{kind[0]}{new}:{output:d}")
                continue
            shift = _zigzag(context - expected[key]) if key in expected else None
            if shift is None or shift >= (len(_DIGITS) if has_columns else 1):
                words.append(f"{key}:{context}")
                shift = 0
            if has_columns:
                rows.append((new, output, shift))
        if rows:
            words.append("*" + "/".join(map(_column, zip(*rows, strict=True))))
        total = sum(step.keys) + sum(step.new_tokens) + sum(step.context_tokens) + sum(step.output_tokens)
        return [*words, f"={total}"]


def _zigzag(number: int) -> int:
    """0, -1, 1, -2 and so on become 0, 1, 2, 3."""
    return 2 * number if number >= 0 else -2 * number - 1


def _column(values: Sequence[int]) -> str:
    return "".join([_DIGITS[value] for value in (values if len(set(values)) > 1 else values[:1])])
