"""Steps captured once and replayed, so that the device does not wait for Python a thousand times a step."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Members, Segment, Shape, staged
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.model.capture import Capture
from instrumented_engine.model.self_checks import require_agreement, row_errors
from instrumented_engine.scheduling.limits import Limits

Forward = Callable[[Batch], Tensor]

# Every replay pays for this many, used or not: in rows of the output head, and in idle programs of attention.
_MOST_SAMPLED, _MOST_CHUNKS = 512, 32
_CHECK_SEQS, _CHECK_TOKENS = 3, 5
# Here a whole network's rounding adds up. A replay that reads stale inputs is off by about 100%.
_HALF_TOLERANCE = 0.3


class GraphSizes(NamedTuple):
    """How steps are captured on a device, and at which numbers of tokens. An engine's largest step is added."""

    new_capture: Callable[[], Capture]
    decode_tokens: tuple[int, ...]
    prompt_tokens: tuple[int, ...]
    """For steps that hold a prompt chunk, with or without decodes."""

    def decode_shapes(self, limits: Limits) -> list[Shape]:
        return [Shape(size, size, size, 0) for size in _up_to(limits.most_members, self.decode_tokens)]

    def prompt_shapes(self, limits: Limits) -> list[Shape]:
        sizes = [size for size in _up_to(limits.most_step_tokens, self.prompt_tokens) if size > 1]
        members = [min(size, limits.most_members, _MOST_SAMPLED) for size in sizes]
        return [Shape(size, n, n, min(size // 2, n, _MOST_CHUNKS)) for size, n in zip(sizes, members, strict=True)]


class StepGraphs:
    """A step is padded to the first of `shapes` that holds it. They rise in every field."""

    def __init__(self, forward: Forward, encoder: BatchEncoder, capture: Capture, shapes: list[Shape]) -> None:
        self._encoder, self._shapes = encoder, shapes
        self._tokens = [shape.tokens for shape in shapes]
        blank = Members.of(Segment(0, [0], [encoder.cache.spare_block]))
        largest = encoder.build(blank, shapes[-1])
        self._inputs = torch.empty_like(encoder.encode(blank, shapes[-1]), device=encoder.cache.device)
        self._logits = torch.empty_like(forward(largest))
        self._replays = {}
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for shape in reversed(shapes):
            batch = encoder.view(blank, shape, self._write(blank, shape))
            self._replays[shape] = capture(partial(_forward_into, self._logits[: shape.sampled], forward, batch))

    def load(self, members: Members, needed: Shape) -> Callable[[], Tensor] | None:
        """The function that runs the step, whose logits last until the next. None if no graph holds it."""
        index = bisect_left(self._tokens, needed.tokens)
        if index == len(self._shapes) or not (shape := self._shapes[index]).holds(needed):
            return None
        self._write(members, shape)

        def replay() -> Tensor:
            self._replays[shape]()
            return self._logits[: needed.sampled]

        return replay

    def _write(self, members: Members, shape: Shape) -> Tensor:
        words = self._encoder.encode(members, shape)
        return self._inputs[: len(words)].copy_(staged(words, self._inputs.device), non_blocking=True)


def check_graphs(graphs: StepGraphs, forward: Forward, encoder: BatchEncoder, limits: Limits, vocab_size: int) -> None:
    """A few prompts, a mixed step and a decode, replayed wherever a graph holds them, against the same unpadded.

    This writes to the pool's first blocks, so it comes before any request.
    """
    num_seqs = min(_CHECK_SEQS, limits.most_members)
    room = min(limits.num_blocks // num_seqs * limits.block_size, limits.max_context_tokens)
    chunk = max(min(_CHECK_TOKENS, limits.token_budget // num_seqs, room // 3), 1)
    width, generator = limits.blocks_for(min(3 * chunk, room)), torch.Generator().manual_seed(0)
    tables = [list(range(index * width, (index + 1) * width)) for index in range(num_seqs)]
    contexts = [0] * num_seqs
    for lengths in ([chunk] * num_seqs, [1] * (num_seqs - 1) + [chunk], [1] * num_seqs)[:room]:
        token_ids = torch.randint(vocab_size, [sum(lengths)], generator=generator).tolist()
        members = Members(token_ids, contexts, lengths, [True] * num_seqs, tables)
        replay = graphs.load(members, members.shape())
        replayed = replay() if replay else None  # First, so that it cannot read what the plain step stored.
        expected = forward(encoder.build(members))
        if replayed is not None:
            errors = row_errors(_centred(replayed), _centred(expected))
            # One row in half precision may have been routed to other experts.
            worst = errors.max() if encoder.cache.dtype == torch.float32 else errors.median()
            require_agreement(worst, encoder.cache.dtype, half_tolerance=_HALF_TOLERANCE)
        contexts = [context + length for context, length in zip(contexts, lengths, strict=True)]


def _centred(logits: Tensor) -> Tensor:
    """Some models' logits share an offset so large that any two rows look alike."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def _forward_into(logits: Tensor, forward: Forward, batch: Batch) -> None:
    logits.copy_(forward(batch))


def _up_to(largest: int, sizes: tuple[int, ...]) -> list[int]:
    fewer = [size for size in sizes if size < largest]
    return fewer if len(fewer) == len(sizes) else [*fewer, largest]
