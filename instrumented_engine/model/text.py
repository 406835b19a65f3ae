"""Prompts to token ids, and token ids back to text."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from instrumented_engine.errors import RequestRefused, first_line

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]

# Some tokenizers drop a leading space unless they can see what came before.
_DECODE_CONTEXT_TOKENS = 4


class TextCodec:
    """`tokenizer` is None for a model that ships without one; it then takes token ids only."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt, keep_last_tokens: int | None = None) -> list[int]:
        if keep_last_tokens is not None and keep_last_tokens < 1:
            raise RequestRefused(f"keep_last_tokens must be at least 1, not {keep_last_tokens}")
        items: Sequence[Any] = prompt
        if isinstance(prompt, str) or (len(items) > 0 and isinstance(items[0], Mapping)):
            items = self._tokenize(prompt)
        items = items[-keep_last_tokens:] if keep_last_tokens else items
        try:
            token_ids = list(map(operator.index, items))
        except TypeError:
            raise RequestRefused("a prompt must be text, chat messages or whole token ids") from None
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self._vocab_size:
                raise RequestRefused(f"{token_id} is not a token id from 0 to {self._vocab_size - 1}")
        return token_ids

    def longest_token_characters(self) -> int:
        return max(map(len, self._tokenizer.get_vocab())) if self._tokenizer else 1

    def stream_decoder(self, prompt: list[int]) -> Callable[[int], str]:
        """Turns each next token into the text it completes, never into part of a character."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            return lambda _: ""
        stream = DecodeStream(ids=prompt[-_DECODE_CONTEXT_TOKENS:], skip_special_tokens=True)
        return lambda token_id: stream.step(backend, token_id) or ""

    def _tokenize(self, prompt: Prompt) -> list[int]:
        if self._tokenizer is None:
            raise RequestRefused("this model has no tokenizer, so prompts must be token ids")
        try:
            is_chat = not isinstance(prompt, str)
            text = self._render_chat(prompt) if is_chat else prompt
            return list(self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False))
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestRefused(f"the prompt cannot be tokenized: {first_line(error)}") from error

    def _render_chat(self, messages: Prompt) -> str:
        if not self._tokenizer.chat_template:
            raise RequestRefused("this model has no chat template, so prompts must be plain text")
        return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
