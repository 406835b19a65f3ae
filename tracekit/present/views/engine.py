"""The engine's side: its steps and who they stalled, its KV pool, and the case for separate pools."""

from typing import NamedTuple

import pandas as pd

from tracekit.diagnosis.chunk_size import prompt_costs
from tracekit.diagnosis.facts import GET_SERVER_SPANS
from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can, main_engine, viewpoint
from tracekit.present.charts import planning, timeline
from tracekit.present.charts import requests as request_charts
from tracekit.present.numbers import duration, percent
from tracekit.present.sentences import word
from tracekit.present.views.page import Context
from tracekit.present.views.step import step_slot
from tracekit.sources import engine_named
from tracekit.store.database import quote, rows, value

_BINS = 360
_MAX_CULPRITS, _MOST_ENGINES = 6, 4
_BUDGETS = [2**power for power in range(3, 17)]


class _Engine(NamedTuple):
    instance: str
    name: str
    role: str | None
    token_budget: int | None
    num_blocks: int | None

    @property
    def title(self) -> str:
        return f"the {self.role} worker {self.name}" if self.role in ("prefill", "decode") else self.name

    @property
    def condition(self) -> str:
        return f"instance = {quote(self.instance)}"


def streams(context: Context) -> None:
    page, scope = context.page, context.scope
    if not (engines := _engines(context)):
        page.say_empty(_why_empty(context, Ability.STEPS, "engine steps"))
        return
    for engine in engines:
        _draw_steps(context, engine)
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
            ORDER BY interference_ns + queue_delay_ns DESC LIMIT {_MAX_CULPRITS}
        )
        SELECT
            dense_rank() OVER (ORDER BY interference_ns + queue_delay_ns DESC, request_no) || '. ' || request_id
                AS label,
            input_tokens, cost.*, is_estimate, 'request:' || request_no AS action
        FROM worst JOIN _requests USING (request_no), (VALUES
            ('interference', interference_ns / 1e9), ('queue', queue_delay_ns / 1e9)
        ) AS cost(phase, seconds)
        WHERE seconds > 0 ORDER BY interference_ns + queue_delay_ns DESC, request_no
    """)
    if blame.empty:
        page.say_empty("No prompt held up the selected requests in this time.")
    else:
        page.draw(request_charts.culprits(blame))


def kv_cache(context: Context) -> None:
    page = context.page
    are_drawn = [_draw_pool(context, engine) for engine in _engines(context)]
    if not any(are_drawn):
        page.say_empty(_why_empty(context, Ability.KV_USE, "the use of KV blocks"))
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
    if value(context.db, "SELECT bool_or(role = 'decode') FROM instances"):
        context.page.say_empty("Prompts and streams already run on different workers, so there is nothing to weigh.")
        return
    if not any_can(context.db, Ability.STEPS):
        context.page.say_empty(_why_empty(context, Ability.STEPS, "what each step cost"))
        return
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


def _engines(context: Context) -> list[_Engine]:
    """Those with steps in the selection, the one that lost most first. A picked request is shown with its own."""
    picked = context.scope.selection.request_no
    own = (
        "" if picked is None else f"WHERE step_no IN (SELECT first_step_no FROM _stretches WHERE request_no = {picked})"
    )
    query = f"""
        SELECT instance, name, role, token_budget, num_blocks FROM _instances JOIN _instance_names USING (instance)
        WHERE instance IN (SELECT instance FROM chosen_steps {own}) ORDER BY list_position(?, instance), name
    """
    ranking = [one["instance"] for one in context.diagnosis.instances]
    found = [_Engine(**one) for one in rows(context.db, context.scope.narrow(query.strip()), ranking)]
    if len(found) > _MOST_ENGINES:
        others = f"Of {len(found):,} engines, these {_MOST_ENGINES} lost most. For another, select its instance."
        context.page.say(others, css_class="tk-hint")
    return found[:_MOST_ENGINES]


def _draw_steps(context: Context, engine: _Engine) -> None:
    scope = context.scope
    # Where steps share a pixel or two, the longest stands for all.
    steps = context.query(f"""
        WITH longest AS (
            SELECT
                arg_max(step_no, busy_ns) AS step_no,
                {scope.seconds("min(start_ns)")} AS start_s,
                {scope.seconds("max(end_ns)")} AS end_s,
                if(count(*) = 1, 1, sum(prompt_ns) / nullif(sum(busy_ns), 0)) AS prompt_share
            FROM chosen_steps WHERE {engine.condition} GROUP BY {scope.bin("start_ns", _BINS)}
        )
        SELECT step_id, start_s, end_s, round(busy_ns / 1e6, 2) AS ms, 'step:' || step_no AS action, part.*
        FROM longest JOIN steps USING (step_no), (VALUES
            ('decode', decode_tokens, 0, decode_tokens, 1),
            ('prefill', prompt_tokens, decode_tokens, decode_tokens + prompt_tokens, round(prompt_share, 2))
        ) AS part(phase, tokens, low, high, share)
        WHERE tokens > 0
    """)
    pauses = context.query(f"""
        SELECT
            'host' AS phase, reason, (end_ns - start_ns) / 1e6 AS ms,
            {scope.seconds("start_ns")} AS start_s, {scope.seconds("end_ns")} AS end_s
        FROM pauses
        WHERE {engine.condition} AND end_ns >= {scope.since_ns} AND start_ns <= {scope.until_ns}
            AND end_ns - start_ns > {scope.bin_ns(_BINS) // 4}
        QUALIFY row_number() OVER (PARTITION BY {scope.bin("start_ns", _BINS)} ORDER BY ms DESC) = 1
    """)
    if steps.empty:
        context.page.say_empty(f"The steps of {engine.title} record no tokens.")
    else:
        context.page.draw(timeline.step_tokens(steps, pauses, engine.token_budget, scope.domain_s, engine.title))


def _draw_pool(context: Context, engine: _Engine) -> bool:
    """Whether its use is recorded."""
    scope = context.scope
    # Use drops to 0 after a step that no request outlives by a bin, so that idle time does not look full.
    use = context.query(f"""
        WITH
            bins AS (
                SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns, max(kv_blocks_used) AS blocks
                FROM chosen_steps WHERE {engine.condition} AND kv_blocks_used IS NOT NULL
                GROUP BY {scope.bin("start_ns", _BINS)}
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
        FROM _preemptions SEMI JOIN chosen USING (request_no) WHERE {engine.condition}
        GROUP BY {scope.bin("start_ns", _BINS)}
        UNION ALL
        SELECT 'recomputation', 'recompute', {scope.seconds("min(start_ns)")}, sum(new_tokens),
            'request:' || min(request_no)
        FROM _stretches JOIN (FROM chosen_steps WHERE {engine.condition}) ON step_no = first_step_no
        WHERE kind = 'recompute'
        GROUP BY {scope.bin("start_ns", _BINS)}
        UNION ALL
        SELECT 'admission blocked', 'queue', {scope.seconds("min(start_ns)")}, max(num_waiting), NULL
        FROM chosen_steps WHERE {engine.condition} AND wait_reason = 'kv_blocks'
        GROUP BY {scope.bin("start_ns", _BINS)}
    """)
    if not use.empty:
        context.page.draw(timeline.kv_use(use, events, engine.num_blocks, scope.domain_s, engine.title))
        if events.empty:
            context.page.say("Nothing was preempted, recomputed or refused blocks there.", css_class="tk-hint")
    return not use.empty


def _why_empty(context: Context, ability: Ability, what: str) -> str:
    if any_can(context.db, ability):
        return "No engine step is in the selection: the engine was idle, or its step spans are missing."
    is_client = viewpoint(context.db) == "client"
    how = word(GET_SERVER_SPANS) if is_client else engine_named(main_engine(context.db)).see_more
    return f"These spans do not record {what}. {how}".strip()
