"""`python -m` this to run `tracekit` until its input closes, so that it ends with its parent however that ends."""

import os
import runpy
import signal
import threading


def _stop_when_input_closes() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    runpy.run_module("tracekit", run_name="__main__")
