"""The scripts and styles that a page needs. Nothing is ever fetched from a network."""

import functools
import os
from contextlib import suppress
from importlib.metadata import version
from importlib.resources import files

import altair as alt
import vl_convert
from platformdirs import user_cache_path


def read_assets(*paths: str) -> str:
    """Scripts share one scope, so joining them is all the bundling that they need."""
    return "\n".join((files("tracekit.present") / path).read_text(encoding="utf-8") for path in paths)


@functools.cache
def vega_script() -> str:
    """Vega, Vega-Lite and vega-embed as one module, which sets `window.vegaEmbed`.

    Bundling takes seconds, so the result is kept in the user's cache folder, if that can be written.
    """
    vega_lite_version = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
    cached = user_cache_path("tracekit") / f"vega-{version('vl-convert-python')}-{vega_lite_version}.js"
    with suppress(OSError):
        return cached.read_text(encoding="utf-8")
    script = vl_convert.javascript_bundle(None, vl_version=vega_lite_version)  # type: ignore[arg-type]
    with suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        draft = cached.with_suffix(f".{os.getpid()}")
        draft.write_text(script, encoding="utf-8")
        draft.replace(cached)
    return script
