"""Measures this model on this machine, so that scenarios can be written in decode steps, not seconds."""

import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import instrumented_engine as ie

if TYPE_CHECKING:
    from instrumented_engine.model.loading import Model

PROBE_SEQS = 4
PROBE_STEPS = 12
LONG_PROBE_STEPS = 6
_MAX_PROMPT_TOKENS = 16_384
# Room for any scenario's output after its longest prompt.
_OUTPUT_MARGIN_TOKENS = 128

_WORDS = (
    "the order was shipped from our warehouse on time and should reach you within three days unless "
    "weather delays it please keep your receipt because returns need proof of payment and an unopened box"
)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    step_ns: float
    """A decode step of a few sequences."""
    prompt_token_ns: float
    max_prompt_tokens: int
    kv_bytes_per_token: int | None = None
    tokens_per_word: float | None = None
    """This and the next are None for a model with no tokenizer."""
    tokenize_word_ns: float | None = None

    def tokens_worth(self, steps: float) -> int:
        """How many prompt tokens cost as much as that many decode steps."""
        return max(1, round(steps * self.step_ns / self.prompt_token_ns))


def prose(num_words: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=num_words))


def words_for(token_ids: list[int]) -> str:
    """Text of about as many tokens, in which equal ids give equal words."""
    words = _WORDS.split()
    return " ".join(words[token_id % len(words)] for token_id in token_ids)


def longest_prompt(context_tokens: int) -> int:
    if context_tokens < 2 * _OUTPUT_MARGIN_TOKENS:
        raise ie.EngineError(
            f"scenarios need a context of {2 * _OUTPUT_MARGIN_TOKENS} tokens, and this model has "
            f"{context_tokens}; use --workload"
        )
    return min(context_tokens - _OUTPUT_MARGIN_TOKENS, _MAX_PROMPT_TOKENS)


def probe_lengths(max_prompt_tokens: int) -> list[int]:
    """Prompts to time in turn, until one is clearly longer than a step."""
    return [2**power for power in range(5, (max_prompt_tokens - 1).bit_length())] + [max_prompt_tokens]


def prompt_token_ns(prefill_ns: float, step_ns: float, num_tokens: int) -> float:
    # Where prompts are nearly free, the difference is mostly noise and may even be negative.
    return max(prefill_ns - step_ns, prefill_ns / 4) / num_tokens


def calibrate(model: "Model") -> Calibration:
    max_prompt_tokens = longest_prompt(model.max_context_tokens)
    num_blocks = max_prompt_tokens // 16 + 2 * PROBE_SEQS
    config = ie.EngineConfig(chunked_prefill=False, prefix_caching=False, block_size=16, num_blocks=num_blocks)
    with ie.Engine(model, config) as engine:
        _decode_step_ns(engine)  # The first steps pay for warming up.
        step_ns = _decode_step_ns(engine)
        for num_tokens in probe_lengths(max_prompt_tokens):
            if (prefill_ns := _prefill_ns(engine, num_tokens)) >= LONG_PROBE_STEPS * step_ns:
                break
        prefill_ns = min(prefill_ns, _prefill_ns(engine, num_tokens))
    tokens_per_word, tokenize_word_ns = _tokenizer_rates(model)
    return Calibration(
        step_ns=step_ns,
        prompt_token_ns=prompt_token_ns(prefill_ns, step_ns, num_tokens),
        max_prompt_tokens=max_prompt_tokens,
        kv_bytes_per_token=model.kv_bytes_per_token,
        tokens_per_word=tokens_per_word,
        tokenize_word_ns=tokenize_word_ns,
    )


def _decode_step_ns(engine: "ie.Engine") -> float:
    params = ie.SamplingParams(max_tokens=PROBE_STEPS, ignore_eos=True)
    streams = [engine.submit([index] * 4, params) for index in range(PROBE_SEQS)]
    times_ns = [time.perf_counter_ns() for _ in streams[-1]]
    return statistics.median(later - earlier for earlier, later in pairwise(times_ns))


def _prefill_ns(engine: "ie.Engine", num_tokens: int) -> float:
    start_ns = time.perf_counter_ns()
    engine.submit([1] * num_tokens, ie.SamplingParams(max_tokens=1)).result()
    return time.perf_counter_ns() - start_ns


def _tokenizer_rates(model: "Model") -> tuple[float | None, float | None]:
    num_words = 10_000
    text = prose(num_words, random.Random(0))
    try:
        num_tokens = len(model.text.encode(text))
    except ie.RequestRefused:
        return None, None
    start_ns = time.perf_counter_ns()
    model.text.encode(text, keep_last_tokens=1)
    return num_tokens / num_words, (time.perf_counter_ns() - start_ns) / num_words
