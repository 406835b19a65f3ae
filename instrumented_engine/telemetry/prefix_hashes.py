"""Keyed hashes of a prompt's prefixes, which show reuse across replicas without showing the prompt."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from instrumented_engine.errors import EngineError

KEY_VARIABLE = "TRACEKIT_PREFIX_KEY"
KEY_FILE_VARIABLE = "TRACEKIT_PREFIX_KEY_FILE"

# 16, 32, 48, 64, 96, 128, 176, 256, ... Changing these, or what is hashed, splits a fleet that is half upgraded.
LENGTHS = tuple(sorted({16 * round(2 ** (power / 2)) for power in range(41)}))

_MIN_KEY_BYTES = 16
_MAX_KEY_BYTES = 4096
_HASH_BITS = 53  # Exact even in a tool that reads JSON numbers as doubles.


@dataclass(frozen=True)
class PrefixHasher:
    key: bytes = field(repr=False)

    @classmethod
    def from_environment(cls) -> Self | None:
        """None without a key. No error quotes either variable, in case the key was put in the wrong one."""
        text, path = os.environ.get(KEY_VARIABLE), os.environ.get(KEY_FILE_VARIABLE)
        if text and path:
            raise EngineError(f"set {KEY_VARIABLE} or {KEY_FILE_VARIABLE}, not both")
        if not (text or path):
            return None
        secret = (_read_key(Path(path)) if path else os.fsencode(text or "")).strip()
        if not _MIN_KEY_BYTES <= len(secret) <= _MAX_KEY_BYTES:
            raise EngineError(
                f"the key from {KEY_FILE_VARIABLE if path else KEY_VARIABLE} must have {_MIN_KEY_BYTES} to "
                f"{_MAX_KEY_BYTES:,} bytes; make one with: openssl rand -hex 32"
            )
        return cls(hashlib.blake2b(secret).digest())

    def attributes(self, prompt: list[int], salt: str | None, adapter: str | None) -> dict[str, list[int]]:
        """Under another salt or adapter the same tokens cannot be reused, so they hash differently."""
        state = hashlib.blake2b(json.dumps([salt, adapter]).encode(), key=self.key, digest_size=8)
        lengths = [length for length in LENGTHS if length <= len(prompt)]
        hashes = []
        for start, end in zip([0, *lengths], lengths, strict=False):
            state.update(struct.pack(f"<{end - start}I", *prompt[start:end]))
            hashes.append(int.from_bytes(state.digest()) >> (64 - _HASH_BITS))
        return {"tracekit.cache.prefix_lengths": lengths, "tracekit.cache.prefix_hashes": hashes} if lengths else {}


def _read_key(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(2 * _MAX_KEY_BYTES)
    except OSError as error:
        raise EngineError(f"cannot read the file that {KEY_FILE_VARIABLE} names: {error.strerror}") from None
