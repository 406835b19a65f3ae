"""Suggests a token budget from what prompt tokens were measured to cost."""

import math
from typing import NamedTuple

from tracekit.store.database import Connection, row

# Without a target: small enough not to stall streams, large enough that rounds are mostly prompt work.
PROMPT_STEPS_PER_ROUND = 2.5
_ROUND_TO_TOKENS = 8


class ChunkPlan(NamedTuple):
    token_budget: int
    step_ns: float
    """The estimated length of a step that uses the whole budget."""
    overhead_ns: float
    token_ns: float

    def prefill_ns(self, num_tokens: int) -> float:
        """How long a prompt would take in such steps."""
        return num_tokens * self.token_ns * self.step_ns / (self.step_ns - self.overhead_ns)


class PromptCosts(NamedTuple):
    token_ns: float
    overhead_ns: float
    decode_tokens: int
    """How much of the budget the decodes take, in all but a tenth of steps."""

    def at_budget(self, token_budget: int, prompt_tokens: float = math.inf) -> ChunkPlan:
        chunk_tokens = min(token_budget - self.decode_tokens, max(prompt_tokens, 1))
        return ChunkPlan(token_budget, self.overhead_ns + chunk_tokens * self.token_ns, self.overhead_ns, self.token_ns)


def prompt_costs(db: Connection, instance: str) -> PromptCosts | None:
    """None if the trace shows no cost for prompts."""
    cost = row(
        db,
        """
        SELECT
            sum(work_ns) / nullif(sum(prompt_tokens), 0) AS token_ns,
            any_value(typical_step_ns) AS overhead_ns,
            quantile_disc(decode_tokens, 0.9) AS decode_tokens
        FROM _met_costs JOIN _typical_steps USING (instance)
        WHERE instance = ?
        """,
        instance,
    )
    return PromptCosts(**cost) if cost["token_ns"] and cost["overhead_ns"] else None


def plan_chunks(db: Connection, instance: str, step_target_ns: float | None) -> ChunkPlan | None:
    """None if prompts have no known cost, or if decoding alone leaves no room for them."""
    costs = prompt_costs(db, instance)
    if costs is None:
        return None
    room_ns = PROMPT_STEPS_PER_ROUND * costs.overhead_ns
    if step_target_ns:
        room_ns = min(room_ns, step_target_ns - costs.overhead_ns)
    budget = int(room_ns / costs.token_ns + costs.decode_tokens) // _ROUND_TO_TOKENS * _ROUND_TO_TOKENS
    return costs.at_budget(budget) if budget > costs.decode_tokens else None
