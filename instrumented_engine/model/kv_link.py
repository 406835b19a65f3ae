"""Moves KV blocks between two processes over torch.distributed's gloo, which carries host memory."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from instrumented_engine.attention.kv_cache import KVCache

_PIECE_BYTES = 2**20
# The prefill side waits for as long as no request comes. A peer's death shows at once, as a closed connection.
_PATIENCE = timedelta(days=365)


class KVLink:
    """The decode side pulls, once it has room. Each side uses it from one thread, beside the engine's."""

    def __init__(self, cache: KVCache, rendezvous: str, rank: int, gbit_per_s: float | None) -> None:
        self._cache, self._peer, self._gbit_per_s = cache, 1 - rank, gbit_per_s
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
        dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2, timeout=_PATIENCE)
        self._stream = torch.cuda.Stream(cache.device) if cache.device.type == "cuda" else None

    def next_key(self) -> int:
        """Waits until the other side asks for a request. This and the rest raise `RuntimeError` if it has died."""
        key = torch.empty(1, dtype=torch.int64)
        dist.recv(key, self._peer)
        return int(key)

    def send(self, blocks: list[int]) -> None:
        start_s, sent_bytes = time.perf_counter(), 0
        with self._beside_the_steps():
            payload = self._cache.gather(blocks)
        for piece in self._pieces(payload):
            sent_bytes += piece.nbytes
            if self._gbit_per_s:
                time.sleep(max(start_s + 8e-9 * sent_bytes / self._gbit_per_s - time.perf_counter(), 0))
            dist.send(piece, self._peer)

    def pull(self, key: int, blocks: list[int]) -> int:
        """Returns the bytes moved, once they are in place."""
        dist.send(torch.tensor([key]), self._peer)
        payload = self._cache.empty_payload(len(blocks))
        for piece in self._pieces(payload):
            dist.recv(piece, self._peer)
        with self._beside_the_steps():
            self._cache.scatter(blocks, payload)
        return payload.nbytes

    def _pieces(self, payload: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(payload.view(torch.uint8).split(_PIECE_BYTES if self._gbit_per_s else payload.nbytes))

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        """On a GPU, a stream of its own. The step that wrote these blocks has ended, since its token was read."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
