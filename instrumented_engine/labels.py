"""Labels: attributes of a request's spans that its caller chooses, such as the tenant. See docs/spans.md."""

import re
from collections.abc import Mapping

from instrumented_engine.errors import EngineError

USER = "user.id"
CONVERSATION = "gen_ai.conversation.id"
ADAPTER = "tracekit.request.adapter"
PRIORITY = "tracekit.request.priority"

MAX_LABELS = 16
MAX_VALUE_CHARACTERS = 256

Labels = tuple[tuple[str, str], ...]
"""Pairs of a name and a value."""

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,127}")
# What the schema and other engines say of a request, and what names the instance that served it.
_RESERVED = re.compile(
    r"(tracekit|service|gen_ai\.(request|response|usage|latency))\..*|host\.name|k8s\.pod\.name", re.IGNORECASE
)


def checked_labels(given: Mapping[str, str | int]) -> Labels:
    """Empty values are left out, and long ones are cut: they come from clients, who are not refused for a label."""
    if not isinstance(given, Mapping):
        raise EngineError(f"labels must map names to values, and not be a {type(given).__name__}")
    if len(given) > MAX_LABELS:
        raise EngineError(f"a request can have {MAX_LABELS} labels, not {len(given)}")
    for name, value in given.items():
        require_label_name(name)
        if not isinstance(value, str | int) or isinstance(value, bool):
            raise EngineError(f"the label {name} must be text or a whole number, not a {type(value).__name__}")
    # As text, so that tenant 7 is one tenant whether it came from Python or from a header.
    return tuple((name, str(value)[:MAX_VALUE_CHARACTERS]) for name, value in given.items() if value != "")


def require_label_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise EngineError(
            f"a label's name is a letter and up to 127 more letters, digits, dots, dashes or underscores, not {name!r}"
        )
    if _RESERVED.fullmatch(name):
        raise EngineError(f"{name} cannot be a label of a request, because the span schema reserves that name")
