"""Step 5: the KV pool, and what the prefix cache did."""

from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can
from tracekit.present.charts import timeline
from tracekit.present.views.engines import TIME_BINS, Engine, engines_shown, why_empty
from tracekit.present.views.page import Context


def kv_cache(context: Context) -> None:
    page = context.page
    are_drawn = [_draw_pool(context, engine) for engine in engines_shown(context)]
    if not any(are_drawn):
        page.say_empty(why_empty(context, Ability.KV_USE, "the KV blocks in use"))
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
        page.say_empty(_why_no_outcomes(context))
    else:
        page.draw(timeline.cache_outcomes(outcomes))


def _why_no_outcomes(context: Context) -> str:
    if any_can(context.db, Ability.MISS_REASONS):
        return "No request in the selection records what the prefix cache did for it."
    return "These spans do not record why the prefix cache missed. Only our engine and our vLLM plug-in do."


def _draw_pool(context: Context, engine: Engine) -> bool:
    """Whether its use is recorded."""
    scope = context.scope
    # Use drops to 0 after a step that no request outlives by a bin, so that idle time does not look full.
    use = context.query(f"""
        WITH
            bins AS (
                SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns, max(kv_blocks_used) AS blocks
                FROM chosen_steps WHERE {engine.condition} AND kv_blocks_used IS NOT NULL
                GROUP BY {scope.bin("start_ns", TIME_BINS)}
            ),
            open AS (SELECT start_ns, max(end_ns) OVER (ORDER BY start_ns) AS until_ns FROM requests)
        SELECT {scope.seconds("start_ns")} AS at_s, blocks FROM bins
        UNION ALL
        SELECT {scope.seconds("end_ns")}, if(until_ns > end_ns + {scope.bin_ns(TIME_BINS)}, blocks, 0)
        FROM bins ASOF JOIN open ON end_ns >= open.start_ns
        QUALIFY coalesce(lead(bins.start_ns) OVER (ORDER BY end_ns) > end_ns + {scope.bin_ns(TIME_BINS)}, true)
        ORDER BY at_s
    """)
    events = context.query(f"""
        SELECT
            'preemption' AS event, 'preempted' AS phase, {scope.seconds("min(start_ns)")} AS at_s,
            sum(discarded_tokens) AS tokens, 'request:' || arg_max(request_no, end_ns - start_ns) AS action
        FROM _preemptions SEMI JOIN chosen USING (request_no) WHERE {engine.condition}
        GROUP BY {scope.bin("start_ns", TIME_BINS)}
        UNION ALL
        SELECT 'recomputation', 'recompute', {scope.seconds("min(start_ns)")}, sum(new_tokens),
            'request:' || min(request_no)
        FROM _stretches JOIN (FROM chosen_steps WHERE {engine.condition}) ON step_no = first_step_no
        WHERE kind = 'recompute'
        GROUP BY {scope.bin("start_ns", TIME_BINS)}
        UNION ALL
        SELECT 'admission blocked', 'queue', {scope.seconds("min(start_ns)")}, max(num_waiting), NULL
        FROM chosen_steps WHERE {engine.condition} AND wait_reason = 'kv_blocks'
        GROUP BY {scope.bin("start_ns", TIME_BINS)}
    """)
    if not use.empty:
        context.page.draw(timeline.kv_use(use, events, engine.num_blocks, scope.domain_s, engine.title))
        if events.empty:
            context.page.say("Nothing was preempted, recomputed or refused blocks there.", css_class="tk-hint")
    return not use.empty
