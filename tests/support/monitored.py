"""A simulated fleet, as vLLM's metrics and log would show it."""

import numpy as np

from benchmarks.monitoring import Monitored, Served, Stepped
from tests.support.paper import EPOCH_NS

EPOCH_S = EPOCH_NS / 1e9


def monitored(fleet, kv_slots=None):
    """With `kv_slots`, the fleet's limit on slots stands for a KV pool that is full at so many requests."""

    def served(one):
        return Served(
            one.at_ms / 1e3, one.admitted_ms / 1e3, [ms / 1e3 for ms in one.tokens_ms], one.prompt, one.cached
        )

    def stepped(end_ms, members, facts):
        deferred = facts["num_waiting"] * (facts["wait_reason"] != "max_seqs")
        return Stepped(end_ms / 1e3, len(members), facts["num_waiting"], deferred, len(members) / (kv_slots or 400))

    return [
        Monitored(
            f"node-{replica}",
            EPOCH_S,
            list(map(served, sent)),
            [stepped(*step[1:]) for step in fleet.steps[replica]],
            256 if kv_slots else fleet.slots,
            100_000,
        )
        for replica, sent in sorted(fleet.sent.items())
    ]


def end_s(engines):
    return max(engine.steps[-1].end_s for engine in engines) + 1


def write_scrapes(path, engines, every_s=5):
    moments_s = np.arange(0, end_s(engines) + every_s, every_s)
    path.write_text("".join(engine.page(at_s, is_stamped=True) for at_s in moments_s for engine in engines))
    return path


def write_pages(folder, pages):
    """By file name."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in pages.items():
        (folder / name).write_text(text)
    return folder


def before_and_after(folder, engine):
    return write_pages(folder, {"before.prom": engine.page(0), "after.prom": engine.page(end_s([engine]))})
