"""Step 6: the case for separate pools."""

import pandas as pd

from tracekit.diagnosis.chunk_size import prompt_costs
from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can
from tracekit.present.charts import planning
from tracekit.present.numbers import duration, percent
from tracekit.present.views.engines import why_empty
from tracekit.present.views.page import Context
from tracekit.store.database import value

_BUDGETS = [2**power for power in range(3, 17)]


def pools(context: Context) -> None:
    if value(context.db, "SELECT bool_or(role IN ('prefill', 'decode')) FROM instances"):
        context.page.say_empty("Prompts and streams already run on different workers, so there is nothing to weigh.")
        return
    if not any_can(context.db, Ability.STEPS):
        context.page.say_empty(why_empty(context, Ability.STEPS, "the costs of steps"))
        return
    time = context.query("""
        SELECT
            instance, sum(prompt_ns) / sum(busy_ns) AS prompt_share,
            (SELECT max(input_tokens - coalesce(cached_tokens, 0)) FROM chosen) AS longest
        FROM chosen_steps GROUP BY instance HAVING sum(busy_ns) > 0 ORDER BY sum(prompt_ns) DESC LIMIT 1
    """).to_dict("records")
    costs = prompt_costs(context.db, time[0]["instance"]) if time else None
    if costs is None or pd.isna(time[0]["longest"]):
        context.page.say_empty("The selection shows no cost for prompts, so chunk sizes cannot be weighed. Widen it.")
        return
    longest = int(time[0]["longest"])
    budgets = [budget for budget in _BUDGETS if costs.decode_tokens < budget < 2 * (longest + costs.decode_tokens)]
    plans = [costs.at_budget(budget, longest) for budget in budgets[-7:] or [longest + costs.decode_tokens + 1]]
    curve = pd.DataFrame(
        [(plan.token_budget, plan.step_ns / 1e6, plan.prefill_ns(longest) / 1e6) for plan in plans],
        columns=["budget", "gap_ms", "ttft_ms"],
    )
    stream_ns = context.targets.stream_ns
    targets_ms = {"gap_ms": stream_ns and stream_ns / 1e6, "ttft_ms": context.targets.ttft_ms}
    context.page.draw(planning.budget_trade(curve, targets_ms, is_estimate=True))
    context.page.say(
        f"Prompts take about {percent(time[0]['prompt_share'])} of this engine's busy time. With separate pools, by "
        f"estimate, gaps would stay near {duration(costs.overhead_ns)} and the longest prompt ({longest:,} tokens) "
        f"would take {duration(longest * costs.token_ns)} and a transfer, at the price of a second device."
    )
