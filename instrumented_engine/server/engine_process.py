"""The process that runs the model. With its own GIL, no amount of HTTP or tokenizing can hold up a step."""

import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

from instrumented_engine import clock
from instrumented_engine.errors import EngineError
from instrumented_engine.processes import become_child
from instrumented_engine.records import Delivery
from instrumented_engine.server.messages import Ready, Refuse, Sender, Start, Submit, receive


def main() -> None:
    become_child()
    sender = Sender(os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library's print would corrupt the messages.
    messages = receive(sys.stdin.buffer)
    try:
        _serve(next(messages), messages, sender)
    except EngineError as error:
        sender.send(error)
    finally:
        sender.close()


def _serve(start: Start, messages: Iterator[Any], sender: Sender) -> None:
    from instrumented_engine.core import Core  # Only once standard output is safe.
    from instrumented_engine.model.loading import load_model

    clock.use_anchor(start.clock_anchor_ns)
    model = load_model(start.model, **start.load_options)
    core = Core(model, start.config, start.trace, sender.send)
    gc.collect()
    gc.freeze()  # Or each full collection would walk everything that torch imported.
    sender.send(Ready(core.limits, model.vocab_size, core.resource))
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
                    core.worker.abort(key)
    finally:
        for key in undelivered:  # The HTTP process has died.
            core.record(Delivery(key, clock.now_ns(), "aborted", None, None))
        core.close()
        gc.unfreeze()


if __name__ == "__main__":
    main()
