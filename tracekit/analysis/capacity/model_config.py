"""Finds a model's config.json, without touching its weights."""

import json
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError


def read_model_config(model: str) -> dict[str, Any]:
    """`model` is a config file, a model's folder, or a Hugging Face name."""
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    if not path.exists():
        if Path(model).is_dir() or path.suffix == ".json":
            raise TracekitError(f"{path} does not exist")
        path = _download(model)
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise TracekitError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise TracekitError(f"{path} is not a model's config.json")
    return config


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Slow to import, and seldom needed.

    try:
        cached = try_to_load_from_cache(model, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub and its HTTP client each raise their own kinds.
        raise TracekitError(
            f"the model {model} is not a file or a folder, and its config could not be fetched from Hugging Face "
            f"({type(error).__name__})"
        ) from error
