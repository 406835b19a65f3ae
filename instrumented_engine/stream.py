"""A request's output as its caller sees it. Text is decoded on the caller's thread, not the engine's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from instrumented_engine.errors import EngineError
from instrumented_engine.updates import Ending


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    """Empty while a character is incomplete, for special tokens, and when the model has no tokenizer."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    request_id: str
    token_ids: list[int]
    text: str
    finish_reason: str
    """`length`, `stop` or `aborted`. A stop token is the last of `token_ids`."""
    input_tokens: int
    cached_tokens: int


class Channel:
    """Carries token ids, and then one ending, from the engine thread to the caller."""

    def __init__(self) -> None:
        self.has_ended = False
        self._items: SimpleQueue[int | Ending] = SimpleQueue()

    def put(self, item: int | Ending) -> None:
        self._items.put(item)
        self.has_ended = isinstance(item, Ending)

    def get(self) -> int | Ending:
        return self._items.get()


class Stream:
    """Iterate to get tokens as they are made, or call `result` to wait for all of them."""

    def __init__(
        self, request_id: str, channel: Channel, to_text: Callable[[int], str], abort: Callable[[], None]
    ) -> None:
        self.request_id = request_id
        self._channel = channel
        self._to_text = to_text
        self._abort = abort
        self._tokens: list[Token] = []
        self._ending: Ending | None = None

    def __iter__(self) -> Iterator[Token]:
        while self._ending is None:
            item = self._channel.get()
            if isinstance(item, Ending):
                self._ending = item
            else:
                self._tokens.append(Token(item, self._to_text(item)))
                yield self._tokens[-1]
        if self._ending.status == "failed":
            raise EngineError(self._ending.error)

    @property
    def done(self) -> bool:
        """Whether the request has ended, so that `result` will not wait."""
        return self._channel.has_ended

    def abort(self) -> None:
        """Stop after the current step and free the blocks. Does nothing once the request has ended."""
        self._abort()

    def result(self) -> Completion:
        for _ in self:
            pass
        assert self._ending is not None
        return Completion(
            request_id=self.request_id,
            token_ids=[token.id for token in self._tokens],
            text="".join(token.text for token in self._tokens),
            finish_reason=self._ending.finish_reason,
            input_tokens=self._ending.input_tokens,
            cached_tokens=self._ending.cached_tokens,
        )
