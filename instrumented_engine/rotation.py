"""When a long recording starts a new file, and which old ones it deletes. Each setting is a flag and a variable."""

import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from instrumented_engine.errors import EngineError

_DEFAULT_FILE_BYTES = 256 * 2**20
# Only whole files are deleted, so each must be a small part of what is kept.
_FILES_KEPT = 8
_SWITCHES = {"1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class Rotation:
    rotate_mib: float | None = None
    rotate_minutes: float | None = None
    keep_gib: float | None = None
    keep_hours: float | None = None
    compress: bool = False

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if name != "compress" and limit is not None and not 0 < limit < math.inf:
                raise EngineError(f"{name} must be a number above 0, not {limit}")

    @classmethod
    def from_environment(cls) -> Self:
        settings = {}
        for field in fields(cls):
            variable, is_switch = f"TRACEKIT_{field.name.upper()}", field.name == "compress"
            if text := os.environ.get(variable):
                try:
                    settings[field.name] = _SWITCHES[text.lower()] if is_switch else float(text)
                except (KeyError, ValueError):
                    wanted = "1 or 0" if is_switch else "a number"
                    raise EngineError(f"{variable} must be {wanted}, not {text!r}") from None
        return cls(**settings)  # type: ignore[arg-type]  # Only `compress` is a flag.

    def stem_and_ending(self, path: Path) -> tuple[str, str]:
        stem = path.name.removesuffix(".gz").removesuffix(".jsonl")
        return stem, ".jsonl.gz" if self.compress or path.suffix == ".gz" else ".jsonl"

    def pattern(self, path: Path) -> Path:
        """Of the files that are written in place of `path`."""
        return path.with_name("-*".join(self.stem_and_ending(path)))

    @property
    def is_asked_for(self) -> bool:
        return self != Rotation()

    @property
    def keep_bytes(self) -> float:
        return (self.keep_gib or math.inf) * 2**30

    @property
    def keep_s(self) -> float:
        return (self.keep_hours or math.inf) * 3600

    @property
    def file_bytes(self) -> float:
        return self.rotate_mib * 2**20 if self.rotate_mib else min(_DEFAULT_FILE_BYTES, self.keep_bytes / _FILES_KEPT)

    @property
    def file_s(self) -> float:
        return self.rotate_minutes * 60 if self.rotate_minutes else self.keep_s / _FILES_KEPT
