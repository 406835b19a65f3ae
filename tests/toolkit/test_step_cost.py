"""The fit, on steps whose true cost is known."""

import numpy as np
import pytest

from tracekit.model.cost_fit import fit_steps
from tracekit.model.step_cost import Arithmetic, Shape

MS = 1e6


def steps(prompt_tokens, batches=None, number=3000):
    """A prompt in every tenth step, beside a batch that wanders."""
    rng = np.random.default_rng(0)
    if batches is None:
        batches = np.abs(np.cumsum(rng.choice([-1, 0, 0, 1], number)) % 100 - 50) + 1
    tokens = np.where(np.arange(len(batches)) % 10 == 0, rng.choice(prompt_tokens, len(batches)), 0)
    return Shape(batches, 500 * batches, (tokens > 0) * 1, tokens, tokens**2 / 2)


def fitted(work, true_ns):
    noise = np.random.default_rng(1).lognormal(0, 0.02, len(true_ns))
    return fit_steps(np.column_stack(np.broadcast_arrays(*work)).astype(float), true_ns * noise, Arithmetic())


def chunk(tokens, batch=8):
    return Shape(batch, 500 * batch, 1, tokens, tokens**2 / 2)


def straight(work):
    return 10 * MS + 50_000 * work.decode_seqs + 40_000 * work.prompt_tokens


TRUTHS = {
    "straight": straight,
    "roofline": lambda work: 2 * MS + np.maximum(15 * MS, 70_000 * work.tokens),
    "a fixed cost for any prompt": lambda work: straight(work) + 8 * MS * (work.prompt_seqs > 0),
    "whole tiles": lambda work: 3 * MS + 17 * MS * np.ceil(work.tokens / 256),
}


@pytest.mark.parametrize("truth", TRUTHS)
def test_a_few_small_steps_are_fitted_as_well_as_many_large_ones(truth):
    work = steps([30, 100, 200, 400] * 2 + [*range(4000, 8000, 50)])
    cost = fitted(work, TRUTHS[truth](work)).cost
    for shape in (*map(chunk, (30, 100, 200, 400, 6000)), chunk(0).without_prompts):
        assert cost.ns(shape) == pytest.approx(TRUTHS[truth](shape), rel=0.06), shape


@pytest.mark.parametrize("truth", ["straight", "a fixed cost for any prompt", "whole tiles"])
def test_a_budget_eight_times_any_recorded_is_priced_roughly_right(truth):
    work = steps(range(10, 460), batches=np.tile([6, 7, 8, 9], 700))
    assert fitted(work, TRUTHS[truth](work)).cost.ns(chunk(4000)) == pytest.approx(TRUTHS[truth](chunk(4000)), rel=0.2)


def test_more_work_never_costs_less_whatever_the_steps_say():
    work = steps(range(1, 3000))
    cost = fitted(work, np.random.default_rng(2).uniform(MS, 90 * MS, len(work.seqs))).cost
    for shapes in (chunk(np.arange(1.0, 20_000)), chunk(64, np.arange(1.0, 500))):
        assert np.diff(cost.ns(shapes)).min() > -1e-3


def test_a_cliff_in_the_batch_size_is_no_slow_spell():
    work = steps([100, 500])
    cost, pace = fitted(work, straight(work) + 20 * MS * (work.seqs > 32))
    below, above = (cost.ns(chunk(0, batch).without_prompts) for batch in (32, 33))
    assert (below, above) == pytest.approx((11.6 * MS, 31.65 * MS), rel=0.03)
    assert np.abs(pace - 1).max() < 0.06


def test_the_large_batches_of_a_slow_spell_are_not_blamed_for_it():
    batches = np.concatenate([np.tile([4, 5, 6, 7, 8], 500), np.repeat(np.arange(5, 45), 5), np.tile([5, 6], 100)])
    work, slowness = steps([100, 500], batches), np.repeat([1, 3, 1], [2500, 200, 200])
    cost, pace = fitted(work, straight(work) * slowness)
    assert cost.ns(chunk(0, 40).without_prompts) == pytest.approx(12 * MS, rel=0.15)
    assert pace[[1000, 2600, 2800]] == pytest.approx([1, 3, 1], rel=0.1)
