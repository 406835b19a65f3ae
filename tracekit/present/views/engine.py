"""The engine's side: its steps and who they stalled, its KV pool, and the case for separate pools."""

import pandas as pd

from tracekit.diagnosis.chunk_size import prompt_costs
from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can
from tracekit.present.charts import planning, timeline
from tracekit.present.charts import requests as request_charts
from tracekit.present.numbers import duration, percent
from tracekit.present.views.page import Context
from tracekit.present.views.step import step_slot
from tracekit.store.database import row

_BINS = 360
_MAX_CULPRITS = 6
_BUDGETS = [2**power for power in range(3, 17)]


def streams(context: Context) -> None:
    page, scope = context.page, context.scope
    # Where steps share a pixel or two, the longest stands for all.
    steps = context.query(f"""
        WITH longest AS (
            SELECT
                arg_max(step_no, busy_ns) AS step_no,
                {scope.seconds("min(start_ns)")} AS start_s,
                {scope.seconds("max(end_ns)")} AS end_s
            FROM chosen_steps GROUP BY {scope.bin("start_ns", _BINS)}
        )
        SELECT step_id, start_s, end_s, round(busy_ns / 1e6, 2) AS ms, 'step:' || step_no AS action, part.*
        FROM longest JOIN steps USING (step_no), (VALUES
            ('decode', decode_tokens, 0, decode_tokens),
            ('prefill', prompt_tokens, decode_tokens, decode_tokens + prompt_tokens)
        ) AS part(phase, tokens, low, high)
        WHERE tokens > 0
    """)
    if steps.empty:
        page.say_empty(_why_empty(context, Ability.STEPS, "engine steps"))
        return
    pauses = context.query(f"""
        SELECT
            'host' AS phase, reason, (end_ns - start_ns) / 1e6 AS ms,
            {scope.seconds("start_ns")} AS start_s, {scope.seconds("end_ns")} AS end_s
        FROM pauses
        WHERE end_ns >= {scope.since_ns} AND start_ns <= {scope.until_ns}
            AND end_ns - start_ns > {scope.bin_ns(_BINS) // 4}
        QUALIFY row_number() OVER (PARTITION BY {scope.bin("start_ns", _BINS)} ORDER BY ms DESC) = 1
    """)
    page.draw(timeline.step_tokens(steps, pauses, _shared_setting(context, "token_budget"), scope.domain_s))
    step_slot(context)
    points = context.query("""
        WITH gaps AS (
            SELECT step_no, prompt_tokens, max(gap_ns) AS gap_ns
            FROM tokens SEMI JOIN chosen USING (request_no) JOIN chosen_steps USING (step_no)
            ANTI JOIN preemptions AS p
                ON p.request_no = tokens.request_no AND p.start_ns < time_ns AND p.end_ns > time_ns - gap_ns
            WHERE gap_ns > 0 GROUP BY ALL
        )
        SELECT
            arg_max(prompt_tokens, gap_ns) AS prompt_tokens,
            max(gap_ns) / 1e6 AS gap_ms,
            'step:' || arg_max(step_no, gap_ns) AS action
        FROM gaps
        GROUP BY floor(3 * log2(1 + gaps.prompt_tokens)), floor(25 * gap_ns / (SELECT max(gap_ns) FROM gaps))
    """)
    if points.empty:
        page.say_empty("No request in the selection has two tokens, so there are no gaps to show.")
    else:
        page.draw(timeline.gaps_against_prompts(points))
    blame = context.query(f"""
        WITH worst AS (
            SELECT request_no, interference_ns, queue_delay_ns, is_estimate
            FROM _harm('chosen', {scope.since_ns}, {scope.until_ns}) SEMI JOIN _requests USING (request_no)
            ORDER BY interference_ns DESC, queue_delay_ns DESC LIMIT {_MAX_CULPRITS}
        )
        SELECT
            dense_rank() OVER (ORDER BY interference_ns DESC, request_no) || '. ' || request_id
                || ' (' || coalesce(input_tokens::VARCHAR, '?') || ' tokens)' AS label,
            cost.*, is_estimate, 'request:' || request_no AS action
        FROM worst JOIN _requests USING (request_no), (VALUES
            ('interference', interference_ns / 1e9), ('queue', queue_delay_ns / 1e9)
        ) AS cost(phase, seconds)
        WHERE seconds > 0 ORDER BY interference_ns DESC, request_no
    """)
    if blame.empty:
        page.say_empty("No prompt held up the selected requests in this time.")
    else:
        page.draw(request_charts.culprits(blame))


def kv_cache(context: Context) -> None:
    page, scope = context.page, context.scope
    # Use drops to 0 after a step that no request outlives by a bin, so that idle time does not look full.
    use = context.query(f"""
        WITH
            bins AS (
                SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns, max(kv_blocks_used) AS blocks
                FROM chosen_steps WHERE kv_blocks_used IS NOT NULL GROUP BY {scope.bin("start_ns", _BINS)}
            ),
            open AS (SELECT start_ns, max(end_ns) OVER (ORDER BY start_ns) AS until_ns FROM requests)
        SELECT {scope.seconds("start_ns")} AS at_s, blocks FROM bins
        UNION ALL
        SELECT {scope.seconds("end_ns")}, if(until_ns > end_ns + {scope.bin_ns(_BINS)}, blocks, 0)
        FROM bins ASOF JOIN open ON end_ns >= open.start_ns
        QUALIFY coalesce(lead(bins.start_ns) OVER (ORDER BY end_ns) > end_ns + {scope.bin_ns(_BINS)}, true)
        ORDER BY at_s
    """)
    events = context.query(f"""
        SELECT
            'preemption' AS event, 'preempted' AS phase, {scope.seconds("min(start_ns)")} AS at_s,
            sum(discarded_tokens) AS tokens, 'request:' || arg_max(request_no, end_ns - start_ns) AS action
        FROM preemptions SEMI JOIN chosen USING (request_no) GROUP BY {scope.bin("start_ns", _BINS)}
        UNION ALL
        SELECT 'recomputation', 'recompute', {scope.seconds("min(start_ns)")}, sum(new_tokens),
            'request:' || min(request_no)
        FROM _stretches JOIN chosen_steps ON step_no = first_step_no WHERE kind = 'recompute'
        GROUP BY {scope.bin("start_ns", _BINS)}
        UNION ALL
        SELECT 'admission blocked', 'queue', {scope.seconds("min(start_ns)")}, max(num_waiting), NULL
        FROM chosen_steps WHERE wait_reason = 'kv_blocks' GROUP BY {scope.bin("start_ns", _BINS)}
    """)
    if use.empty:
        page.say_empty(_why_empty(context, Ability.KV_USE, "the use of KV blocks"))
    else:
        page.draw(timeline.kv_use(use, events, _shared_setting(context, "num_blocks"), scope.domain_s))
        if events.empty:
            page.say_empty("Nothing was preempted, recomputed or refused blocks.")
    outcomes = context.query("""
        WITH reasons AS (
            SELECT
                if(miss_reason = 'none', 'no miss', miss_reason) || ' (' || count(*) || ')' AS label,
                sum(coalesce(cached_tokens, 0)) AS reused,
                sum(coalesce(lost_tokens, 0)) AS lost,
                sum(input_tokens) AS total
            FROM chosen WHERE miss_reason IS NOT NULL GROUP BY miss_reason
        )
        SELECT label, part.* FROM reasons, (VALUES
            ('reused', reused), ('computed, avoidably', lost), ('computed', total - reused - lost)
        ) AS part(fate, tokens)
        WHERE tokens > 0
    """)
    if outcomes.empty:
        page.say_empty("No request in the selection records what the prefix cache did for it.")
    else:
        page.draw(timeline.cache_outcomes(outcomes))


def pools(context: Context) -> None:
    time = context.query("""
        SELECT
            instance, sum(prompt_ns) / sum(busy_ns) AS prompt_share,
            (SELECT max(input_tokens - coalesce(cached_tokens, 0)) FROM chosen) AS longest
        FROM chosen_steps GROUP BY instance HAVING sum(busy_ns) > 0 ORDER BY sum(prompt_ns) DESC LIMIT 1
    """).to_dict("records")
    costs = prompt_costs(context.db, time[0]["instance"]) if time else None
    if costs is None or pd.isna(time[0]["longest"]):
        context.page.say_empty("The selection shows no cost for prompts, so chunk sizes cannot be weighed.")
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


def _why_empty(context: Context, ability: Ability, what: str) -> str:
    if not any_can(context.db, ability):
        return f"These spans do not record {what}."
    return "No engine step is in the selection: the engine was idle, or its step spans are missing."


def _shared_setting(context: Context, name: str) -> int | None:
    """None unless every instance has the same."""
    found = row(context.db, f"SELECT min({name}) AS least, max({name}) AS most FROM instances")
    return found["most"] if found["least"] == found["most"] else None
