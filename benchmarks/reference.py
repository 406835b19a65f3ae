"""The reference data and the incident generator, which lie beside the clone and are no part of it."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

SHARED = Path(__file__).parents[2] / "shared"


def require_shared() -> None:
    if not SHARED.is_dir():
        print(f"Skipped: this needs the reference data in {SHARED}.")
        sys.exit(0)


def generator() -> ModuleType:
    if (folder := str(SHARED / "tools" / "incidents")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module("generate")


def targets_of(arguments: list[str]) -> dict[str, float]:
    """From the generator's flags to keywords."""
    return {flag[2:].replace("-", "_"): float(ms) for flag, ms in zip(arguments[::2], arguments[1::2], strict=True)}
