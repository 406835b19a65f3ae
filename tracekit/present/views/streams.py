"""Step 4: the engine's steps, and whom they stalled."""

from tracekit.model.abilities import Ability
from tracekit.present.charts import requests as request_charts
from tracekit.present.charts import timeline
from tracekit.present.views.engines import TIME_BINS, Engine, engines_shown, why_empty
from tracekit.present.views.page import Context

_MAX_CULPRITS = 6


def streams(context: Context) -> None:
    if engines := engines_shown(context):
        for engine in engines:
            _draw_steps(context, engine)
        _draw_gaps(context)
    else:
        context.page.say_empty(why_empty(context, Ability.TOKEN_TIMES, "engine steps"))
    # Without steps, the ledger may still have inferred whose prompts were in the way.
    if not _draw_culprits(context) and engines:
        context.page.say_empty("No prompt held up the selected requests in this time.")


def _draw_gaps(context: Context) -> None:
    # A preemption ends a run of tokens, so only the gap before a run can hold one.
    points = context.query("""
        WITH
            found AS (
                SELECT step_no, gap_ns FROM _later_tokens('chosen')
                UNION ALL
                SELECT step_no, gap_ns FROM _token_runs AS run SEMI JOIN chosen USING (request_no)
                ANTI JOIN preemptions AS p
                    ON p.request_no = run.request_no AND p.start_ns < time_ns AND p.end_ns > time_ns - gap_ns
            ),
            gaps AS (
                SELECT step_no, prompt_tokens, max(gap_ns) AS gap_ns
                FROM found JOIN chosen_steps USING (step_no) WHERE gap_ns > 0 GROUP BY ALL
            )
        SELECT
            arg_max(prompt_tokens, gap_ns) AS prompt_tokens,
            max(gap_ns) / 1e6 AS gap_ms,
            'step:' || arg_max(step_no, gap_ns) AS action
        FROM gaps
        GROUP BY floor(3 * log2(1 + gaps.prompt_tokens)), floor(25 * gap_ns / (SELECT max(gap_ns) FROM gaps))
    """)
    if points.empty:
        context.page.say_empty("No request in the selection has two tokens, so there are no gaps to show.")
    else:
        context.page.draw(timeline.gaps_against_prompts(points))


def _draw_culprits(context: Context) -> bool:
    """Whether there are any."""
    scope = context.scope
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
    if not blame.empty:
        context.page.draw(request_charts.culprits(blame))
    return not blame.empty


def _draw_steps(context: Context, engine: Engine) -> None:
    scope = context.scope
    # Where steps share a pixel or two, the longest stands for all.
    steps = context.query(f"""
        WITH longest AS (
            SELECT
                arg_max(step_no, busy_ns) AS step_no,
                {scope.seconds("min(start_ns)")} AS start_s,
                {scope.seconds("max(end_ns)")} AS end_s,
                if(count(*) = 1, 1, sum(prompt_ns) / nullif(sum(busy_ns), 0)) AS prompt_share
            FROM chosen_steps WHERE {engine.condition} GROUP BY {scope.bin("start_ns", TIME_BINS)}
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
            AND end_ns - start_ns > {scope.bin_ns(TIME_BINS) // 4}
        QUALIFY row_number() OVER (PARTITION BY {scope.bin("start_ns", TIME_BINS)} ORDER BY ms DESC) = 1
    """)
    if steps.empty:
        context.page.say_empty(f"The steps of {engine.title} record no tokens.")
    else:
        context.page.draw(timeline.step_tokens(steps, pauses, engine.token_budget, scope.domain_s, engine.title))
