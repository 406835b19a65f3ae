"""Each instance's step cost, fitted to its steps and kept in tables for the ledger."""

import json
import pickle
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracekit.model.cost_fit import CLIFF_RATIO, Fit, fit_prices, fit_steps
from tracekit.model.like_work import profile_of
from tracekit.model.pipelines import count_stages, time_alone_ns
from tracekit.model.slow_spells import Spells, find_spells
from tracekit.model.step_cost import Arithmetic, Floats, Shape
from tracekit.store.database import Connection, row

_SUMMARY_STEPS = 2000
_MANY_STEPS = 20
_LEAST_SLOWDOWN = 1.25
# Below this, one more sequence is itself a large part of the batch.
_LEAST_CLIFF_SEQS = 4
_ARITHMETIC = """
    SELECT
        if(layer_parameters > 0, greatest(head_parameters, 0) / layer_parameters, 0) AS head_tokens,
        if(layer_parameters > 0, 2.0 * greatest(attention_width, 0) / layer_parameters, 0) AS pair_tokens
    FROM _instances WHERE instance = ?
"""


class FittedSteps(NamedTuple):
    """Every step that did work, in order of time."""

    step_nos: Floats
    middles_ns: Floats
    busy_ns: Floats
    shapes: Floats
    fit: Fit
    pipeline_stages: int = 1
    """With more, `busy_ns` is what each step would have taken with the pipeline to itself."""

    @property
    def work(self) -> Shape:
        return Shape(*self.shapes.T)


def fitted_steps(db: Connection, instances: list[str], origin_ns: int = 0) -> FittedSteps | None:
    """Of all their steps, so that the fit is the same in every selection. None if they have none."""
    query = f"""
        SELECT
            step_no, start_ns - ? + busy_ns / 2 AS middle_ns, busy_ns, start_ns - span_start_ns AS overlap_ns,
            {", ".join(Shape._fields)}
        FROM _all_steps
        WHERE instance IN (SELECT unnest(?)) AND busy_ns > 0 AND decode_seqs + prompt_seqs > 0
        ORDER BY middle_ns, step_no
    """
    columns = db.execute(query, [origin_ns, instances]).fetchnumpy().values()
    step_nos, middles_ns, busy_ns, overlaps_ns, *work = (np.asarray(column, dtype=np.float64) for column in columns)
    if not len(step_nos):
        return None
    shapes, arithmetic = np.column_stack(work), Arithmetic(**row(db, _ARITHMETIC, instances[0]))
    if (stages := count_stages(db, instances[0], busy_ns, overlaps_ns)) > 1:
        busy_ns = time_alone_ns(busy_ns, overlaps_ns, stages)
    return FittedSteps(step_nos, middles_ns, busy_ns, shapes, fit_steps(shapes, busy_ns, arithmetic), stages)


def fit_instances(db: Connection, instances: str) -> None:
    """Adds to `_step_fits` and `_step_estimates` those in the table `instances` that are not there yet."""
    unfitted = (
        f"FROM _step_offsets SEMI JOIN {instances} AS wanted USING (instance) ANTI JOIN _step_fits USING (instance)"
    )
    for instance, *_ in db.execute(unfitted).fetchall():
        if steps := fitted_steps(db, [instance]):
            _store(db, instance, steps)


def _store(db: Connection, instance: str, steps: FittedSteps) -> None:
    work, (cost, pace), busy_ns = steps.work, steps.fit, steps.busy_ns
    # Unless its stages are equal, a pipeline looks slower the fuller it is. So its pace is not judged.
    is_judged = steps.pipeline_stages == 1
    if is_judged:
        spells = store_pace(db, instance, steps, _LEAST_SLOWDOWN)
    else:
        spells = find_spells(steps.middles_ns, work, np.ones(len(pace)), _LEAST_SLOWDOWN)
    usual_ns, usual_base_ns = (spells.best_pace * cost.ns(shape) for shape in (work, work.without_prompts))
    base_ns = np.minimum(usual_base_ns * pace / spells.best_pace, busy_ns)
    cliff_ns = np.zeros(len(busy_ns))
    for seqs, jump_ns in _cliffs(steps) if is_judged else ():
        db.execute("INSERT INTO _cliffs VALUES (?, ?, ?)", [instance, seqs, spells.best_pace * jump_ns])
        cliff_ns += spells.best_pace * jump_ns * (work.seqs > seqs)
    draft_ns = usual_ns - spells.best_pace * cost.ns(work._replace(draft_tokens=0))
    # As text, since DuckDB takes a list parameter one Python object at a time.
    columns = (steps.step_nos, base_ns, usual_base_ns, usual_ns, cliff_ns, draft_ns, 1e4 * spells.slowdowns)
    texts = [json.dumps(np.minimum(column, 2**62).round().astype(np.int64).tolist()) for column in columns]
    db.execute(f"INSERT INTO _step_estimates SELECT {', '.join(['unnest(?::VARCHAR::BIGINT[])'] * 7)} / 1e4", texts)

    errors = np.abs(usual_ns / busy_ns - 1)[work.prompt_seqs == 0]
    decode_parts_ns = np.minimum(usual_base_ns, busy_ns)
    typical_ns = _median(decode_parts_ns[work.decode_seqs > 0]) or _median(decode_parts_ns) or busy_ns.min()
    # Whatever the median, a step with no more attention than many others had is within what the fit has seen.
    pairs = np.sort(work.prompt_pairs[work.prompt_seqs > 0])
    typical_pairs = max(_median(pairs) or 0, float(pairs[-_MANY_STEPS]) / 4 if len(pairs) >= _MANY_STEPS else 0)
    lines = (
        *_line([np.ones(len(busy_ns)), work.decode_seqs, work.decode_context_tokens], usual_base_ns),
        *_line([work.prompt_tokens, work.prompt_pairs], (usual_ns - usual_base_ns) * (work.prompt_seqs > 0)),
    )
    summary = [instance, *lines, len(errors), _median(errors), round(typical_ns), typical_pairs, steps.pipeline_stages]
    db.execute(f"INSERT INTO _step_fits VALUES ({', '.join('?' * len(summary))})", summary)


def store_pace(db: Connection, instance: str, steps: FittedSteps, least_ratio: float) -> Spells:
    """Its slow spells, and the profile by which it is compared with its peers."""
    cost, pace = steps.fit
    found = find_spells(steps.middles_ns, steps.work, pace, least_ratio)
    for first, last, ratio in found.spells:
        edges_ns = steps.middles_ns[[first, last]] + steps.busy_ns[[first, last]] * [-0.5, 0.5]
        end_ratio = np.median(found.slowdowns[last - (last - first) // 10 : last + 1])
        values = [instance, *edges_ns.astype(np.int64).tolist(), last - first + 1, ratio, float(end_ratio)]
        db.execute("INSERT INTO _slow_spells VALUES (?, ?, ?, ?, ?, ?)", values)
    profile = profile_of(cost, found.best_pace, steps.shapes, steps.busy_ns / found.slowdowns, found.wander)
    db.execute("INSERT INTO _profiles VALUES (?, ?)", [instance, pickle.dumps(profile)])
    return found


def _cliffs(steps: FittedSteps) -> Iterator[tuple[float, float]]:
    """The jumps after which a step makes far fewer tokens a second than before."""
    cost, work = steps.fit.cost, steps.work
    context_tokens = work.decode_context_tokens.sum() / max(work.decode_seqs.sum(), 1)
    for seqs, jump_ns in cost.jumps_ns:
        below_ns = cost.ns(Shape(seqs, seqs * context_tokens, 0, 0, 0))
        if seqs >= _LEAST_CLIFF_SEQS and below_ns + jump_ns >= CLIFF_RATIO * below_ns:
            yield seqs, jump_ns


def _line(features: list[Floats], fitted_ns: Floats) -> list[float]:
    """The straight line nearest to a part of the cost. Where the steps cannot tell, the first feature takes it all."""
    chosen = np.flatnonzero(fitted_ns >= 1)
    if not len(chosen):
        return [0.0] * len(features)
    chosen = chosen[:: len(chosen) // _SUMMARY_STEPS + 1]
    table, fitted_ns = np.column_stack(features)[chosen], fitted_ns[chosen]
    ties = np.diag((table / fitted_ns[:, None]).max(axis=0))[1:]
    prices: list[float] = fit_prices(table, fitted_ns, np.zeros(len(chosen), dtype=bool), ties).tolist()
    return prices


def _median(values: Floats) -> float | None:
    return float(np.median(values)) if len(values) else None
