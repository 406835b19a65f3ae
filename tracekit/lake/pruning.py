"""Deletes a lake's oldest windows."""

import math
import time

from tracekit.lake import id_index, rollup
from tracekit.lake.layout import CACHE, SPANS, WINDOW_NS, window_folder
from tracekit.lake.place import Lake

_TOPS = (SPANS, f"{CACHE}/{rollup.KIND}", f"{CACHE}/{id_index.KIND}")


def prune(lake: Lake, *, keep_s: float = math.inf, keep_bytes: float = math.inf) -> None:
    """Age goes by the spans' own times. However small the limit on size, the newest two windows stay."""
    if min(keep_s, keep_bytes) == math.inf:
        return
    held_bytes = 0
    for number, window_ns in enumerate(reversed(lake.windows())):
        folders = [f"{top}/{window_folder(window_ns)}" for top in _TOPS]
        if held_bytes <= keep_bytes < math.inf:
            held_bytes += sum(size_bytes for folder in folders for size_bytes in lake.files(folder).values())
        if time.time() - (window_ns + WINDOW_NS) / 1e9 > keep_s or (number >= 2 and held_bytes > keep_bytes):
            for folder in folders:
                lake.remove_folder(folder)
