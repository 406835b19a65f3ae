import time


def wait_until(condition, timeout_s=60):
    """Returns what the condition did."""
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return found
