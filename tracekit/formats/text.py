"""Which encoding a user's file is in. `json.loads` asks the same function when it is given bytes."""

import json


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. It serves for CSV as well as JSON."""
    return json.detect_encoding(start)
