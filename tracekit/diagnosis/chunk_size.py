"""Suggests a token budget from what prompt tokens were measured to cost."""

from typing import NamedTuple

from tracekit.database import Connection, row

# Without a target: small enough not to stall streams, large enough that rounds are mostly prompt work.
_PROMPT_STEPS_PER_ROUND = 2.5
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


def plan_chunks(db: Connection, instance: str, step_target_ns: float | None) -> ChunkPlan | None:
    """None if the trace shows no cost for prompts, or if decoding alone leaves no room for them."""
    cost = row(
        db,
        """
        SELECT
            sum(work_ns) / nullif(sum(prompt_tokens), 0) AS token_ns,
            any_value(typical_step_ns) AS overhead_ns,
            quantile_disc(decode_tokens, 0.9) AS decode_tokens
        FROM _step_costs JOIN _yardsticks USING (instance)
        WHERE instance = ?
        """,
        instance,
    )
    if not cost["token_ns"] or not cost["overhead_ns"]:
        return None
    room_ns = _PROMPT_STEPS_PER_ROUND * cost["overhead_ns"]
    if step_target_ns:
        room_ns = min(room_ns, step_target_ns - cost["overhead_ns"])
    budget = int(room_ns / cost["token_ns"] + cost["decode_tokens"]) // _ROUND_TO_TOKENS * _ROUND_TO_TOKENS
    chunk_tokens = budget - cost["decode_tokens"]
    if chunk_tokens < 1:
        return None
    step_ns = cost["overhead_ns"] + chunk_tokens * cost["token_ns"]
    return ChunkPlan(budget, step_ns, cost["overhead_ns"], cost["token_ns"])
