"""One request as the scheduler sees it: tokens that are known, and tokens whose KV is computed."""

import random
from array import array

from instrumented_engine.config import SamplingParams
from instrumented_engine.records import Kind


class Sequence:
    def __init__(
        self,
        key: int,
        prompt: list[int],
        params: SamplingParams,
        *,
        eos_token_ids: frozenset[int] = frozenset(),
        cache_salt: str | None = None,
    ) -> None:
        self.key = key
        self.params = params
        self.cache_salt = cache_salt
        self.token_ids = list(prompt)
        self.num_prompt_tokens = len(prompt)
        self.num_computed_tokens = 0
        self.num_cached_tokens = 0
        """Prompt tokens that the prefix cache supplied at first admission."""
        self.num_tokens_before_preemption = 0
        """The furthest it had computed when it lost its blocks: work below this mark is repeated."""
        self.block_table = array("q")
        """It only grows, or is replaced whole: the device keeps a copy of each, and is sent only what is new."""
        self.block_hashes: list[bytes] = []
        self.finish_reason: str | None = None
        # Its own generator, so that a seed gives the same text whoever shares the batch.
        self.rng = random.Random(params.seed)
        self._stop_token_ids = set(params.stop_token_ids) | (set() if params.ignore_eos else eos_token_ids)

    @property
    def output(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def kind(self) -> Kind:
        if self.num_computed_tokens < self.num_tokens_before_preemption:
            return "recompute"
        return "decode" if len(self.token_ids) > self.num_prompt_tokens else "prefill"

    def append(self, token_id: int) -> None:
        assert self.num_pending_tokens == 0, "a token can only follow a fully computed sequence"
        self.token_ids.append(token_id)
        if token_id in self._stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.token_ids) - self.num_prompt_tokens == self.params.max_tokens:
            self.finish_reason = "length"
