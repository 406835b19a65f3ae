"""One worker's process: its own weights, pool, scheduler, and device or cores."""

import gc
import os
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from instrumented_engine import clock
from instrumented_engine.errors import EngineError
from instrumented_engine.loop import EngineLoop
from instrumented_engine.pipes import Sender, receive, to_parent
from instrumented_engine.pools.messages import Abort, Connect, Loaded, Offer, Release, Report, Start
from instrumented_engine.pools.workers import DecodeWorker, PrefillWorker
from instrumented_engine.processes import become_child
from instrumented_engine.records import Record
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.gc_watch import GcWatch
from instrumented_engine.updates import Update


def main() -> None:
    become_child()
    sender, messages = to_parent(), receive(sys.stdin.buffer)
    try:
        _serve(next(messages), messages, sender)
    except EngineError as error:
        sender.send(error)
    sender.close()
    os._exit(0)  # The link's thread is waiting inside gloo, which would abort an ordinary exit.


def _serve(start: Start, messages: Iterator[Any], sender: Sender) -> None:
    clock.use_anchor(start.clock_anchor_ns)
    if start.cores:  # Before torch is imported, which sizes its threads then.
        os.environ["OMP_NUM_THREADS"] = str(len(start.cores))
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, start.cores)
    from instrumented_engine.model.compilation import watching_compilers
    from instrumented_engine.model.device import measure_peaks
    from instrumented_engine.model.executor import ModelExecutor
    from instrumented_engine.model.kv_link import KVLink
    from instrumented_engine.model.loading import load_model

    model = load_model(start.model, **start.load_options)
    peaks = measure_peaks(model.device, model.dtype).describe() if start.is_traced else {}
    limits = replace(model.limits(start.config), role=start.role)
    executor = ModelExecutor(model, limits)
    sender.send(Loaded(limits, model.vocab_size, model.eos_token_ids, executor.describe() | peaks))
    if next(messages, None) is None:
        return
    link = KVLink(executor.cache, start.rendezvous, int(start.role == "decode"), start.link_gbit_per_s)
    gc.collect()
    gc.freeze()
    records: deque[Record] = deque()

    def report(update: Update, offers: list[Offer]) -> None:
        sender.send(Report(update, [records.popleft() for _ in range(len(records))], offers))

    loop = EngineLoop(Scheduler(limits), executor, clock.now_ns, records.append if start.is_traced else None)
    parts = loop, link, report, watching_compilers(records.append)
    worker = PrefillWorker(*parts) if start.role == "prefill" else DecodeWorker(*parts, records.append)
    GcWatch(records.append)
    sender.send(Connect())
    for message in messages:
        match message, worker:
            case Sequence(), _:
                worker.submit(message)
            case Abort(key), _:
                worker.abort(key)
            case Release(key), PrefillWorker():
                worker.release(key)
            case Offer(), DecodeWorker():
                worker.offer(message)
    worker.stop()


if __name__ == "__main__":
    main()
