"""Fits what a step costs on each instance, so that a mixed step can be split between its members.

    busy_ns = step_ns + decode_seq_ns * decoding sequences + decode_context_ns * their context tokens
            + prompt_token_ns * prompt tokens + prompt_pair_ns * their query-key pairs

The first line is the step's decode part.
"""

import numpy as np
from numpy.typing import NDArray

from tracekit.database import Connection, rows

Floats = NDArray[np.float64]

_FEATURES = "1, decode_seqs, decode_context_tokens, prompt_tokens, prompt_pairs"
_HAS_WORK = "busy_ns > 0 AND decode_seqs + prompt_seqs > 0"
_BATCH_TERMS = [1, 2]
# Decode-only steps show the decode part directly. The others only settle what those leave open.
_PROMPT_STEP_WEIGHT = 0.05
# Fewer prompt steps than this cannot tell the cost of attention from the cost of a token.
_MIN_STEPS_FOR_PAIRS = 8
_RIDGE = 1e-4
_ROBUST_ROUNDS = 5


def fit_cost_models(db: Connection) -> None:
    db.execute("""
        CREATE TABLE cost_models (
            instance VARCHAR, step_ns DOUBLE, decode_seq_ns DOUBLE, decode_context_ns DOUBLE,
            prompt_token_ns DOUBLE, prompt_pair_ns DOUBLE, decode_only_steps BIGINT, decode_error DOUBLE
        )
    """)
    for found in rows(db, f"SELECT DISTINCT instance FROM _step_work WHERE {_HAS_WORK}"):
        query = f"SELECT busy_ns, {_FEATURES} FROM _step_work WHERE {_HAS_WORK} AND instance = ? ORDER BY step_no"
        columns = db.execute(query, [found["instance"]]).fetchnumpy().values()
        table = np.column_stack([np.asarray(column, dtype=np.float64) for column in columns])
        busy_ns, features = table[:, 0], table[:, 1:]
        is_decode_only = features[:, 3] == 0
        if (~is_decode_only).sum() < _MIN_STEPS_FOR_PAIRS:
            features[:, 4] = 0
        coefficients = fit_prices(features, busy_ns, np.where(is_decode_only, 1.0, _PROMPT_STEP_WEIGHT))
        errors = np.abs(features @ coefficients / busy_ns - 1)[is_decode_only]
        decode_error = float(np.median(errors)) if len(errors) else None
        values = [found["instance"], *coefficients.tolist(), len(errors), decode_error]
        db.execute("INSERT INTO cost_models VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)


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
