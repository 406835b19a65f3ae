"""The process that runs the model. With its own GIL, no amount of HTTP or tokenizing can hold up a step."""

import gc
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from instrumented_engine import clock
from instrumented_engine.errors import EngineError
from instrumented_engine.pipes import Sender, receive, to_parent
from instrumented_engine.pools.coordinator import Coordinator
from instrumented_engine.processes import become_child
from instrumented_engine.records import Delivery
from instrumented_engine.server.messages import Ready, Refuse, Start, Submit

if TYPE_CHECKING:
    from instrumented_engine.core import Core


def main() -> None:
    become_child()
    sender = to_parent()
    messages = receive(sys.stdin.buffer)
    try:
        _serve(next(messages), messages, sender)
    except EngineError as error:
        sender.send(error)
    finally:
        sender.close()


def _serve(start: Start, messages: Iterator[Any], sender: Sender) -> None:
    clock.use_anchor(start.clock_anchor_ns)
    core: Core | Coordinator
    if start.pools:
        core = Coordinator(start.model, start.load_options, start.config, start.pools, start.trace, sender.send)
    else:
        core = _start_colocated(start, sender)
    gc.collect()
    gc.freeze()  # Or each full collection would walk everything that torch imported.
    sender.send(Ready(core.limits, core.vocab_size, core.resource))
    undelivered: set[int] = set()
    try:
        for message in messages:
            match message:
                case Submit(arrival, params):
                    undelivered.add(arrival.key)
                    core.submit(arrival, params)
                case Refuse(arrival, reason):
                    core.refuse(arrival, reason)
                case Delivery(key):
                    undelivered.discard(key)
                    core.record(message)
                    core.abort(key)
    finally:
        for key in undelivered:  # The HTTP process has died.
            core.record(Delivery(key, clock.now_ns(), "aborted", None, None))
        core.close()
        gc.unfreeze()


def _start_colocated(start: Start, sender: Sender) -> "Core":
    from instrumented_engine.core import Core  # Only once standard output is safe.
    from instrumented_engine.model.loading import load_model

    return Core(load_model(start.model, **start.load_options), start.config, start.trace, sender.send)


if __name__ == "__main__":
    main()
