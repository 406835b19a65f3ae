"""The pace of instances without steps. A stream's mean gap is the mean of its steps, so it stands in for one."""

import json

import numpy as np

from tracekit.model.cost_fit import Fit, by_differences, fit_prices, running_pace
from tracekit.model.step_cost import Curve, Floats, Shape, StepCost
from tracekit.model.step_fits import FittedSteps, store_pace
from tracekit.store.database import Connection

_MIN_TOKENS, _MIN_STREAMS = 8, 30
_MOST_FITTED = 5000
# The pairs that lie across a change of pace are left out of a second fit.
_STEADY_SHARE = 0.6
_USUAL_QUANTILE, _CLEAR_RATIO = 0.1, 1.25
# Preemption, cache hits and sampling all hide in these spans, so more is asked of them than of steps.
_LEAST_RATIO = 1.5
_REQUESTS = """
    SELECT
        request_no,
        coalesce(scheduled_ns, first_token_ns) - origin_ns, first_token_ns - origin_ns, last_token_ns - origin_ns,
        if(instance = $1, greatest(input_tokens - coalesce(cached_tokens, 0), 0), 0), input_tokens,
        if(stream_instance = $1, output_tokens, 0)
    FROM _all_requests, _origin
    WHERE $1 IN (instance, stream_instance) AND last_token_ns >= first_token_ns AND input_tokens + output_tokens >= 0
    ORDER BY first_token_ns // 2 + last_token_ns // 2, request_no
"""
_UNFITTED = """
    SELECT instance FROM _instances SEMI JOIN {} AS wanted USING (instance) ANTI JOIN _profiles USING (instance)
    WHERE list_contains(abilities, 'stages') AND NOT list_contains(abilities, 'steps')
        AND instance NOT IN (FROM _sampled_instances)
"""


def fit_streams(db: Connection, instances: str) -> None:
    """Adds to `_profiles`, `_slow_spells` and `_stream_slowdowns` those in the table `instances` that are not there."""
    for (instance,) in db.execute(_UNFITTED.format(instances)).fetchall():
        if streams := _fitted_streams(db, instance):
            slowdowns = store_pace(db, instance, streams, _LEAST_RATIO).slowdowns
            columns = (streams.step_nos[slowdowns > 1], slowdowns[slowdowns > 1])
            insert = "INSERT INTO _stream_slowdowns SELECT unnest(?::VARCHAR::DOUBLE[]), unnest(?::VARCHAR::DOUBLE[])"
            db.execute(insert, [json.dumps(column.tolist()) for column in columns])


def _fitted_streams(db: Connection, instance: str) -> FittedSteps | None:
    columns = (np.asarray(one, np.float64) for one in db.execute(_REQUESTS, [instance]).fetchnumpy().values())
    request_nos, scheduled_ns, first_ns, last_ns, fresh, inputs, outputs = columns
    is_timed = (outputs >= _MIN_TOKENS) & (last_ns > first_ns)
    if is_timed.sum() < _MIN_STREAMS:
        return None
    from_ns, to_ns, gaps = first_ns[is_timed], last_ns[is_timed], outputs[is_timed] - 1

    def during_streams(starts_ns: Floats, ends_ns: Floats, rates: Floats) -> Floats:
        edges_ns, places = np.unique(np.concatenate([starts_ns, ends_ns]), return_inverse=True)
        levels = np.cumsum(np.bincount(places, np.concatenate([rates, -rates])))[:-1]
        so_far = np.concatenate([[0], np.cumsum(levels * np.diff(edges_ns))])
        amounts: Floats = np.maximum(np.interp(to_ns, edges_ns, so_far) - np.interp(from_ns, edges_ns, so_far), 0)
        return amounts

    prefill_ns = np.maximum(first_ns - scheduled_ns, 1000)
    seqs, context = (
        during_streams(first_ns, last_ns, each) / (to_ns - from_ns)
        for each in (np.sign(outputs), np.sign(outputs) * (inputs + outputs / 2))
    )
    tokens, pairs = (
        during_streams(first_ns - prefill_ns, first_ns, each / prefill_ns) / gaps
        for each in (fresh, fresh * (inputs - fresh / 2))
    )
    nothing, gaps_ns = np.zeros(len(gaps)), (to_ns - from_ns) / gaps
    work = Shape(seqs, context, nothing, tokens, pairs, nothing)
    fit = _fit(work, gaps_ns)
    origin_ns = db.execute("FROM _origin").fetchall()[0][0]
    return FittedSteps(request_nos[is_timed], origin_ns + (from_ns + to_ns) / 2, gaps_ns, np.column_stack(work), fit)


def _fit(work: Shape, gaps_ns: Floats) -> Fit:
    """As for steps, a change of pace is found first, or the fuller batches that it brings would be blamed for it."""
    features = np.column_stack(
        [np.ones(len(gaps_ns)), work.seqs, work.decode_context_tokens, work.prompt_tokens, work.prompt_pairs]
    )
    # Streams a batch apart met different work, and most likely the same pace.
    lag = min(int(np.median(work.seqs)) + 1, len(gaps_ns) // 4)
    earlier = np.arange(len(gaps_ns) - lag)
    pace = running_pace(gaps_ns / by_differences(features, gaps_ns, earlier, earlier + lag))
    changes = np.abs(np.log(pace[lag:] / pace[:-lag]))
    earlier = earlier[changes <= np.quantile(changes, _STEADY_SHARE)]
    pace = running_pace(gaps_ns / by_differences(features, gaps_ns, earlier, earlier + lag))
    pace /= np.quantile(pace, _USUAL_QUANTILE)
    cost = _linear_cost(features, gaps_ns / np.where(pace > _CLEAR_RATIO, pace, 1))
    return Fit(cost, running_pace(gaps_ns / np.maximum(cost.ns(work), 1)))


def _linear_cost(features: Floats, gaps_ns: Floats) -> StepCost:
    some = slice(None, None, len(gaps_ns) // _MOST_FITTED + 1)
    table, measured_ns = features[some], gaps_ns[some]
    prices = fit_prices(table, measured_ns, np.zeros(len(table), dtype=bool), np.zeros((0, len(table.T)))).tolist()
    step_ns, seq_ns, context_ns, token_ns, pair_ns = prices
    return StepCost(
        step_ns=step_ns,
        by_seqs=Curve((0, 1), (0, seq_ns)),
        context_token_ns=context_ns,
        prompt_token_ns=token_ns,
        prompt_pair_ns=pair_ns,
    )
