"""A change to an incident, as the JSON that is printed and posted."""

import re
import unicodedata

from tracekit.diagnosis.facts import Fact, first_few
from tracekit.present.clock import clock_range, iso_time
from tracekit.present.sentences import word
from tracekit.transport.watch.state import Event
from tracekit.transport.watch.tracker import Change

_ENDINGS = {"recovered": "", "silent": ", because its instances stopped writing spans"}
_MOST_CHARACTERS = 700
# Even in a code block, chat tools act on these: they end it, mention someone, or make a link.
_LOOKALIKES = str.maketrans("`<>&@", "\u02cb\u2039\u203a\uff06\uff20")
_LINK = re.compile(r"(?<=:)(?=//)|(?<=\bwww)(?=\.)", re.IGNORECASE)


def event_of(change: Change, command: str) -> Event:
    incident, ending = change
    worst = incident.worst
    event = {
        "event": "closed" if ending else "opened",
        "id": incident.id,
        "cause": worst.cause,
        "instances": list(incident.instance_names),
        "instance_names": list(incident.instance_names.values()),
        "start_ns": incident.start_ns,
        "end_ns": incident.end_ns if ending else None,
        "as_of_ns": incident.changed_ns,
        "ending": ending,
        "summary": worst.summary,
        "advice": worst.advice,
        "command": command,
    }
    return event | {"text": _chat_text(change, command)}


def _chat_text(change: Change, command: str) -> str:
    """Only our own words are outside the code block."""
    incident, ending = change
    worst, where = incident.worst, word(Fact("On {names}.", names=first_few(list(incident.instance_names.values()))))
    if ending:
        when = f"from {clock_range(incident.start_ns, incident.end_ns, with_date=True)}"
        title, lines = f"closed{_ENDINGS[ending]}", [where, worst.summary]
    else:
        title, when = "opened", f"since {iso_time(incident.start_ns)}"
        lines = [where, worst.summary, f"Next: {worst.advice}"]
    # A command that had to be changed would no longer do what it says.
    lines = [*map(_inert, lines), *[command] * (_defused(command) == command)]
    return "\n".join([f"Incident {incident.id} {title}: `{worst.cause}` {when}", "```", *lines, "```"])


def _inert(text: str) -> str:
    text = _LINK.sub("\u200b", _defused(text))
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"


def _defused(text: str) -> str:
    shown = (" " if unicodedata.category(one) in ("Cc", "Cf", "Cs", "Zl", "Zp") else one for one in text)
    return "".join(shown).translate(_LOOKALIKES)
