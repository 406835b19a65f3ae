"""Measures a server through its API, so that scenarios fit it as they fit the engine in `run`.

Only whole requests are timed, since a proxy that buffers would hide the pace of a stream.
"""

import asyncio
import random
import secrets

from instrumented_engine.clock import now_ns
from tracekit.errors import TracekitError
from tracekit.experiments import calibration
from tracekit.experiments.api_client import Api, Exchange
from tracekit.experiments.calibration import Calibration, prose
from tracekit.formats.workloads.request import Request

_UNSTATED_CONTEXT_TOKENS = 4096
_PROBE_WORDS = 10_000


async def calibrate(api: Api) -> Calibration:
    max_prompt_tokens = calibration.longest_prompt(api.max_context_tokens or _UNSTATED_CONTEXT_TOKENS)
    await _probe(api, input_tokens=4, output_tokens=2)  # The first pays for connecting.
    step_ns = await _decode_step_ns(api)
    for num_tokens in calibration.probe_lengths(max_prompt_tokens):
        prefill_ns = _duration_ns(await _probe(api, input_tokens=num_tokens))
        if prefill_ns >= calibration.LONG_PROBE_STEPS * step_ns:
            break
    text = await _probe(api, prompt=prose(num_words := min(64, max_prompt_tokens // 8), random.Random()))
    tokenize_word_ns = None
    if api.counts_tokens:  # Such servers can also tokenize a text and keep only its end.
        pasted = await _probe(api, prompt=prose(_PROBE_WORDS, random.Random()), keep_last_tokens=1)
        tokenize_word_ns = max(_duration_ns(pasted) - step_ns, _duration_ns(pasted) / 4) / _PROBE_WORDS
    return Calibration(
        step_ns=step_ns,
        prompt_token_ns=calibration.prompt_token_ns(prefill_ns, step_ns, num_tokens),
        max_prompt_tokens=max_prompt_tokens,
        tokens_per_word=(text.usage.get("prompt_tokens") or num_words) / num_words,
        tokenize_word_ns=tokenize_word_ns,
    )


async def _decode_step_ns(api: Api) -> float:
    async def batch(output_tokens: int) -> tuple[int, int]:
        probes = (_probe(api, input_tokens=4, output_tokens=output_tokens) for _ in range(calibration.PROBE_SEQS))
        first = min(await asyncio.gather(*probes), key=_duration_ns)
        return _duration_ns(first), first.usage.get("completion_tokens") or len(first.token_times_ns)

    (short_ns, short_tokens), (long_ns, long_tokens) = await batch(1), await batch(2 * calibration.PROBE_STEPS)
    return max(long_ns - short_ns, long_ns / 4) / max(long_tokens - short_tokens, 1)


async def _probe(api: Api, *, output_tokens: int = 1, **prompt: object) -> Exchange:
    request = Request(arrival_ns=0, output_tokens=output_tokens, **prompt)  # type: ignore[arg-type]
    route, body = api.body_for(request, row=-secrets.randbits(60))  # A prompt that no cache has seen.
    exchange = Exchange("calibration", now_ns())
    await api.post(route, body, {"x-request-id": f"calibration-{secrets.token_hex(3)}"}, exchange)
    if exchange.status != "ok":
        raise TracekitError(f"a request to measure the server got {exchange.error}: {exchange.error_detail}")
    return exchange


def _duration_ns(exchange: Exchange) -> int:
    return exchange.end_ns - exchange.sent_ns
