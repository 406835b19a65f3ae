"""Which fast paths are in use, and why any other is not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from instrumented_engine.errors import Unavailable, first_line

FastPath = Literal[
    "cpu_kernels",
    "fused_modules",
    "packed_weights",
    "merged_projections",
    "compiled_layers",
    "attention_kernel",
    "decode_graphs",
    "prompt_graphs",
]

_MAX_REASON_CHARACTERS = 300

_logger = logging.getLogger(__name__)


class FastPaths:
    """A model's, or with `parent`, an engine's on top of its model's."""

    def __init__(self, parent: "FastPaths | None" = None) -> None:
        self._parent = parent
        self._outcomes: dict[FastPath, str | None] = {}
        self._warned: set[FastPath] = parent._warned if parent else set()

    @contextmanager
    def trying(self, path: FastPath) -> Iterator[None]:
        """The body sets the path up and checks it. If it raises, it must leave the plain path as it was."""
        try:
            yield
        except Exception as error:  # Compilers, drivers and models each raise their own kinds.
            self.give_up(path, error)
        else:
            self._outcomes.setdefault(path, None)

    def give_up(self, path: FastPath, error: Exception) -> None:
        kind = "" if isinstance(error, Unavailable) else f"{type(error).__name__}: "
        self._outcomes[path] = reason = (kind + first_line(error))[:_MAX_REASON_CHARACTERS]
        if path not in self._warned:
            self._warned.add(path)
            _logger.warning("steps will be slower without the fast path %s: %s", path, reason)
            _logger.debug("the whole error", exc_info=error)

    @property
    def in_use(self) -> list[FastPath]:
        return [path for path, reason in self._all_outcomes().items() if reason is None]

    @property
    def fallbacks(self) -> dict[FastPath, str]:
        return {path: reason for path, reason in self._all_outcomes().items() if reason is not None}

    def describe(self) -> dict[str, list[str]]:
        return {
            "tracekit.engine.fast_paths": list(self.in_use),
            "tracekit.engine.fallbacks": [f"{path}: {reason}" for path, reason in self.fallbacks.items()],
        }

    def _all_outcomes(self) -> dict[FastPath, str | None]:
        return (self._parent._outcomes if self._parent else {}) | self._outcomes
