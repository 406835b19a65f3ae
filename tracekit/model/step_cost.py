"""What a step costs, by its work. The ledger splits mixed steps with this, and a replay times its steps with it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.store.database import Connection

Floats = NDArray[np.float64]

# Fewer prompt steps than this cannot tell the cost of attention from the cost of a token.
MIN_STEPS_FOR_PAIRS = 8
_BATCH_TERMS = [1, 2]
# Decode-only steps show the decode part directly. The others only settle what those leave open.
_PROMPT_STEP_WEIGHT = 0.05
_RIDGE = 1e-4
_ROBUST_ROUNDS = 5


class Shape(NamedTuple):
    """A step's work. A query-key pair is the unit of attention's cost."""

    decode_seqs: int
    decode_context_tokens: int
    prompt_seqs: int
    prompt_tokens: int
    prompt_pairs: float


class Prices(NamedTuple):
    """In nanoseconds each."""

    step: float
    decode_seq: float
    decode_context_token: float
    prompt_token: float
    prompt_pair: float
    having_a_prompt: float = 0
    """Engines often have a faster path for steps of decodes alone."""
    prompt_seq: float = 0
    token: float = 0
    """Through the layers, be it a prompt's or a decode's."""
    knee_tokens: float = 0
    """Fewer tokens cost as much as this many, since their arithmetic hides behind reading the weights."""

    def step_ns(self, shape: Shape) -> Any:
        """`shape` may hold arrays, for many steps at once."""
        tokens = shape.decode_seqs + shape.prompt_tokens
        return (
            self.step
            + self.decode_seq * shape.decode_seqs
            + self.decode_context_token * shape.decode_context_tokens
            + self.having_a_prompt * (shape.prompt_seqs > 0)
            + self.prompt_seq * shape.prompt_seqs
            + self.prompt_token * shape.prompt_tokens
            + self.prompt_pair * shape.prompt_pairs
            + self.token * (tokens + (self.knee_tokens - tokens) * (tokens < self.knee_tokens))
        )

    def decode_part_ns(self, shape: Shape) -> Any:
        """What the step would have cost with no prompt in it."""
        return self.step_ns(shape._replace(prompt_seqs=0, prompt_tokens=0, prompt_pairs=0))


def recorded_steps(db: Connection, instances: list[str], origin_ns: int = 0) -> tuple[Floats, Floats, Floats]:
    """Of every step that did work, in order of time: its middle, its busy time, and a row of its `Shape`."""
    query = f"""
        SELECT start_ns - ? + busy_ns / 2 AS middle_ns, busy_ns, {", ".join(Shape._fields)} FROM _all_steps
        WHERE instance IN (SELECT unnest(?)) AND busy_ns > 0 AND decode_seqs + prompt_seqs > 0
        ORDER BY middle_ns, step_no
    """
    columns = db.execute(query, [origin_ns, instances]).fetchnumpy().values()
    table = np.column_stack([np.asarray(column, dtype=np.float64) for column in columns])
    return table[:, 0], table[:, 1], table[:, 2:]


def fit_instances(db: Connection, instances: str) -> None:
    """Adds to `_step_fits` those in the table `instances` that are not there yet.

    Each is fitted to all of its steps, so that a request's ledger is the same in every selection.
    """
    unfitted = (
        f"FROM _step_offsets SEMI JOIN {instances} AS wanted USING (instance) ANTI JOIN _step_fits USING (instance)"
    )
    for instance, *_ in db.execute(unfitted).fetchall():
        _, busy_ns, shapes = recorded_steps(db, [instance])
        if len(busy_ns):
            db.execute(f"INSERT INTO _step_fits VALUES ({', '.join('?' * 10)})", [instance, *_fit(busy_ns, shapes)])


def fit_prices(features: Floats, busy_ns: Floats, prior_weights: Floats) -> Floats:
    """Non-negative least squares on relative error, with Huber weights against hiccups.

    The first three features are 1, decoding sequences, and their context tokens.
    """
    from scipy.optimize import nnls  # Slow to import, and `--help` has no use for it.

    relative = features / busy_ns[:, None]
    scale = np.maximum(relative.max(axis=0), 1e-30)
    design = relative / scale
    # If the batch never varies, its cost is called fixed, so that it is not extrapolated.
    ridge = _RIDGE * np.eye(features.shape[1])[_BATCH_TERMS]
    weights = prior_weights
    for _ in range(_ROBUST_ROUNDS):
        matrix = np.vstack([design * weights[:, None], ridge])
        solution, _ = nnls(matrix, np.append(weights, np.zeros(len(ridge))), maxiter=1000)
        residuals = np.maximum(np.abs(design @ solution - 1), 1e-6)
        weights = prior_weights * np.sqrt(np.minimum(1, 2 * np.median(residuals) / residuals))
    coefficients: Floats = solution / scale
    return coefficients


def _fit(busy_ns: Floats, shapes: Floats) -> list[float | None]:
    """A row of `_step_fits`. Only the first five prices are fitted, with most weight on the decode part."""
    work: Any = Shape(*shapes.T)
    is_decode_only = work.prompt_tokens == 0
    pairs = work.prompt_pairs * ((~is_decode_only).sum() >= MIN_STEPS_FOR_PAIRS)
    features = np.column_stack(
        [np.ones(len(busy_ns)), work.decode_seqs, work.decode_context_tokens, work.prompt_tokens, pairs]
    )
    fitted = fit_prices(features, busy_ns, np.where(is_decode_only, 1.0, _PROMPT_STEP_WEIGHT)).tolist()
    prices = Prices(*fitted)
    errors = np.abs(prices.step_ns(work) / busy_ns - 1)[is_decode_only]
    decode_parts_ns = np.minimum(busy_ns, prices.decode_part_ns(work).round())
    typical_step_ns = _median(decode_parts_ns[work.decode_seqs > 0])
    if typical_step_ns is None:
        typical_step_ns = _median(decode_parts_ns) or busy_ns.min()
    typical_pairs = _median(work.prompt_pairs[work.prompt_seqs > 0]) or 0
    return [*fitted, len(errors), _median(errors), round(typical_step_ns), typical_pairs]


def _median(values: Floats) -> float | None:
    return float(np.median(values)) if len(values) else None
