"""Appends to a folder of span files, durably."""

import os
from pathlib import Path

from instrumented_engine.rotation import Rotation
from instrumented_engine.telemetry.rotating_files import RotatingFiles, sync_folder
from tracekit.errors import TracekitError


class SpanFolder(RotatingFiles):
    def __init__(self, path: Path, rotation: Rotation | None = None) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TracekitError(f"cannot use {path} as a folder: {error.strerror}") from error
        if not os.access(path, os.W_OK):
            raise TracekitError(f"cannot write to the folder {path}")
        sync_folder(path.absolute().parent)
        super().__init__(path / "spans.jsonl", rotation or Rotation(), sync=True)
