"""The settings once a model has filled in the blanks, and the requests they rule out."""

from dataclasses import dataclass

from instrumented_engine.config import EngineConfig, Policy, Role

DEFAULT_TOKEN_BUDGET = 512


@dataclass(frozen=True, kw_only=True)
class Limits:
    policy: Policy
    token_budget: int
    max_seqs: int
    block_size: int
    num_blocks: int
    chunked_prefill: bool
    prefix_caching: bool
    max_context_tokens: int
    role: Role = "colocated"

    @classmethod
    def resolve(cls, config: EngineConfig, *, max_context_tokens: int, spare_kv_tokens: int) -> "Limits":
        """`spare_kv_tokens` is how large a pool the device can comfortably hold."""
        blocks_for_full_batch = config.max_seqs * -(-max_context_tokens // config.block_size)
        spare_blocks = max(1, spare_kv_tokens // config.block_size)
        unchunked_budget = max_context_tokens + config.max_seqs
        default_budget = DEFAULT_TOKEN_BUDGET if config.chunked_prefill else unchunked_budget
        return cls(
            policy=config.policy,
            token_budget=config.token_budget or default_budget,
            max_seqs=config.max_seqs,
            block_size=config.block_size,
            num_blocks=config.num_blocks or min(blocks_for_full_batch, spare_blocks),
            chunked_prefill=config.chunked_prefill,
            prefix_caching=config.prefix_caching,
            max_context_tokens=max_context_tokens,
        )

    @property
    def most_members(self) -> int:
        """Of one step. Each has a token of the budget, and a block of its own to write to."""
        return min(self.max_seqs, self.token_budget, self.num_blocks)

    @property
    def longest_table(self) -> int:
        return min(self.blocks_for(self.max_context_tokens), self.num_blocks)

    @property
    def most_step_tokens(self) -> int:
        return min(self.token_budget, self.num_blocks * self.block_size, self.max_seqs * self.max_context_tokens)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def room_after(self, prompt_tokens: int) -> int:
        """The most tokens that could follow such a prompt, and at least 1."""
        return max(min(self.max_context_tokens, self.num_blocks * self.block_size + 1) - prompt_tokens, 1)

    def why_never_fits(self, prompt_tokens: int, max_tokens: int) -> str | None:
        """Why a request could not finish even with the engine to itself; None if it could."""
        if prompt_tokens == 0:
            return "the prompt is empty"
        asked = f"{prompt_tokens} prompt tokens plus {max_tokens} to generate"
        if prompt_tokens + max_tokens > self.max_context_tokens:
            return f"{asked} exceed the model's context of {self.max_context_tokens} tokens"
        # The last token is sampled but never fed back, so it needs no KV.
        num_blocks = self.blocks_for(prompt_tokens + (0 if self.role == "prefill" else max_tokens - 1))
        if num_blocks > self.num_blocks:
            return f"{asked} need {num_blocks} KV blocks, and num_blocks is {self.num_blocks}"
        if self.role != "decode" and not self.chunked_prefill and prompt_tokens > self.token_budget:
            return (
                f"a prompt of {prompt_tokens} tokens exceeds token_budget ({self.token_budget}) "
                "and chunked prefill is off"
            )
        return None


@dataclass(frozen=True, kw_only=True)
class PoolLimits(Limits):
    """The decode worker's, and through them, what a request must fit on both."""

    prefill: Limits

    @classmethod
    def of(cls, prefill: Limits, decode: Limits) -> "PoolLimits":
        return cls(**vars(decode), prefill=prefill)

    def why_never_fits(self, prompt_tokens: int, max_tokens: int) -> str | None:
        if reason := self.prefill.why_never_fits(prompt_tokens, max_tokens):
            return f"{reason} on the prefill worker" if prompt_tokens else reason
        reason = super().why_never_fits(prompt_tokens, max_tokens)
        return reason and f"{reason} on the decode worker"
