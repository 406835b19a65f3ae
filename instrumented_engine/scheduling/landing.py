"""The decode worker's side of a transfer, without the copying: who waits for room, and for what."""

from dataclasses import dataclass

from instrumented_engine.records import Transfer, WaitReason
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence


@dataclass
class Incoming:
    seq: Sequence
    since_ns: int
    room_ns: int | None = None
    wait_reason: WaitReason = "none"

    def transfer(self, end_ns: int, num_bytes: int, *, has_landed: bool = True) -> Transfer:
        room_ns = end_ns if self.room_ns is None else self.room_ns
        return Transfer(self.seq.key, self.since_ns, room_ns, end_ns, num_bytes, self.wait_reason, has_landed)


class Landing:
    """First come, first served. While a request waits here, its blocks stay taken on the prefill worker."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.waiting: dict[int, Incoming] = {}

    def offer(self, seq: Sequence, since_ns: int) -> None:
        behind = next(iter(self.waiting.values())).wait_reason if self.waiting else "none"
        self.waiting[seq.key] = Incoming(seq, since_ns, wait_reason=behind)

    def make_room(self, now_ns: int) -> list[Incoming]:
        """Those whose copy can begin."""
        cleared = []
        while self.waiting:
            first = next(iter(self.waiting.values()))
            if (obstacle := self._scheduler.try_reserve(first.seq)) != "none":
                first.wait_reason = obstacle
                break
            first.room_ns = now_ns
            cleared.append(self.waiting.pop(first.seq.key))
        return cleared
