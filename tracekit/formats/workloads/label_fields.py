"""The fields of either layout that say whose request a row is, and of which conversation."""

import logging
from collections.abc import Mapping
from typing import Any

# In letters only, and the first that a row has is taken.
_SPELLINGS = {
    "user": ("user", "userid", "tenant", "tenantid"),
    "conversation_id": ("conversationid", "genaiconversationid", "sessionid"),
}
LABEL_SPELLINGS = frozenset(spelling for spellings in _SPELLINGS.values() for spelling in spellings)

_logger = logging.getLogger(__name__)


class LabelReader:
    """One for each file. A value that is no id is passed over with one warning, since the row can run without it."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()

    def read(self, cells: Mapping[str, Any], where: str) -> dict[str, Any]:
        """`cells` is a row, by its names' letters. Returns fields of `Request`."""
        found: dict[str, str] = {}
        for field, spellings in _SPELLINGS.items():
            for cell in (cells[spelling] for spelling in spellings if cells.get(spelling) is not None):
                if type(cell) not in (str, int):
                    self._warn(field, where)
                elif text := str(cell).strip():
                    found.setdefault(field, text)
        return found

    def _warn(self, field: str, where: str) -> None:
        if field not in self._warned_of:
            self._warned_of.add(field)
            _logger.warning("%s: %s is not read, because it is neither text nor a whole number", where, field)
