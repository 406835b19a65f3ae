"""The kinds of traffic that scenarios are mixed from. Times and prompt sizes are in decode steps."""

import datetime
import math
import random
from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit.experiments.calibration import Calibration, prose
from tracekit.formats.workloads.request import Part, Request, Workload

BLOCK_TOKENS = 16


class Traffic:
    def __init__(self, calibration: Calibration, seed: int) -> None:
        self.calibration = calibration
        self._rng = random.Random(seed)

    def tokens(self, steps: float, at_least: int = 1) -> int:
        """Prompt tokens worth that many steps, up to half the context so that parts can be combined."""
        return min(max(self.calibration.tokens_worth(steps), at_least), self.calibration.max_prompt_tokens // 2)

    def budget(self, steps: float) -> int:
        """A token budget with that many steps' worth of prompt, beside a few decodes."""
        return self.tokens(steps) + 4

    def ms(self, steps: float) -> float:
        return float(f"{steps * self.calibration.step_ns / 1e6:.3g}")

    def arrivals(self, number: int, gap_steps: float, start_steps: float = 0) -> list[int]:
        """Evenly spread, with jitter: unlike Poisson arrivals, a short run then holds no accidental burst."""
        offsets = (start_steps + (index + self._rng.uniform(0, 0.5)) * gap_steps for index in range(number))
        return [round(offset * self.calibration.step_ns) for offset in offsets]

    def chats(self, arrivals_ns: list[int], outputs: tuple[int, int] = (20, 50)) -> Workload:
        """Short prompts and streamed answers."""
        typical = min(self.tokens(0.8, at_least=8), 96)
        return [self._request("chat", at_ns, (), self._about(typical), outputs) for at_ns in arrivals_ns]

    def documents(self, arrivals_ns: list[int], steps: float, outputs: tuple[int, int] = (3, 6)) -> Workload:
        """Long prompts. Where no single prompt can take that long, several arrive together."""
        workload = []
        for at_ns in arrivals_ns:
            total = self._about(self.calibration.tokens_worth(steps))
            number = math.ceil(total / self.calibration.max_prompt_tokens)
            workload += [self._request("long", at_ns, (), total // number, outputs) for _ in range(number)]
        return workload

    def questions(
        self, arrivals_ns: list[int], prefixes: list[Part], own_steps: float, outputs: tuple[int, int]
    ) -> Workload:
        """Prompts that take turns among shared prefixes, each followed by tokens of its own."""
        own_tokens = self.tokens(own_steps, at_least=4) * 3 // 4
        return [
            self._request("ask", at_ns, (prefixes[index % len(prefixes)],), self._about(own_tokens), outputs)
            for index, at_ns in enumerate(arrivals_ns)
        ]

    def conversation(self, name: str, arrivals_ns: list[int], system: Part, turn_steps: float) -> Workload:
        """Each turn's prompt is the one before it, and more."""
        parts = [system]
        workload = []
        turn_tokens = min(self.tokens(turn_steps), self.calibration.max_prompt_tokens // (3 * len(arrivals_ns)))
        for turn, at_ns in enumerate(arrivals_ns):
            parts.append(Part(f"{name} turn {turn}", self._about(turn_tokens)))
            workload.append(replace(self._request(name, at_ns, tuple(parts), 0, (8, 20)), conversation_id=name))
        return workload

    def timestamped(self, arrivals_ns: list[int], steps: float) -> Workload:
        """One long system prompt with the time of day at its head."""
        shared_tokens = self.tokens(steps, at_least=6 * BLOCK_TOKENS)
        if self.calibration.tokens_per_word is None:
            system = Part("system", shared_tokens)
            return [self._request("ask", ns, (Part(f"time {ns}", 8), system), 4, (6, 14)) for ns in arrivals_ns]
        policy = prose(round(shared_tokens / self.calibration.tokens_per_word), self._rng)
        workload = []
        for at_ns in arrivals_ns:
            time = datetime.datetime(2026, 1, 1, 9) + datetime.timedelta(microseconds=at_ns // 1000)
            prompt = f"{time.time().isoformat('milliseconds')} Store policy: {policy}\nQ: {prose(3, self._rng)}?"
            workload.append(replace(self._request("ask", at_ns, (), 0, (6, 14)), prompt=prompt, input_tokens=None))
        return workload

    def pasted_logs(self, arrivals_ns: list[int], steps: float) -> Workload:
        """Texts that take that long to tokenize, and are then cut down to their last few tokens."""
        if self.calibration.tokenize_word_ns is None:
            raise TracekitError("this scenario needs a model with a tokenizer, or a server that can truncate prompts")
        num_words = round(steps * self.calibration.step_ns / self.calibration.tokenize_word_ns)
        return [
            replace(
                chat,
                request_id="log",
                prompt=prose(self._about(num_words), self._rng),
                keep_last_tokens=chat.input_tokens,
                input_tokens=None,
            )
            for chat in self.chats(arrivals_ns, (6, 14))
        ]

    def _about(self, typical: int) -> int:
        return max(1, round(typical * self._rng.uniform(0.8, 1.2)))

    def _request(
        self, label: str, at_ns: int, parts: tuple[Part, ...], own_tokens: int, outputs: tuple[int, int]
    ) -> Request:
        return Request(
            request_id=label,
            arrival_ns=at_ns,
            parts=parts,
            input_tokens=sum(part.tokens for part in parts) + own_tokens,
            output_tokens=self._rng.randint(*outputs),
        )


def merged(*workloads: Workload) -> Workload:
    """In order of arrival from time 0, with each id made unique by its place: chat-0, long-1, chat-2."""
    ordered = sorted((request for workload in workloads for request in workload), key=lambda r: r.arrival_ns)
    return [
        replace(
            request, request_id=f"{request.request_id}-{row}", arrival_ns=request.arrival_ns - ordered[0].arrival_ns
        )
        for row, request in enumerate(ordered)
    ]


def blocks_for(request: Request) -> int:
    assert request.input_tokens is not None
    return math.ceil((request.input_tokens + request.output_tokens) / BLOCK_TOKENS)
