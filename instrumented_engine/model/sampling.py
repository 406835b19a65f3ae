"""Picks each sequence's next token."""

import torch
from torch import Tensor

from instrumented_engine.attention.batch import upload
from instrumented_engine.scheduling.sequence import Sequence


def sample(logits: Tensor, seqs: list[Sequence]) -> Tensor:
    """`logits` is (sequences, vocabulary). The tokens stay on the device, and nothing here waits for it."""
    token_ids = logits.max(-1).indices
    random_rows = [row for row, seq in enumerate(seqs) if seq.params.temperature > 0]
    # A row's way of drawing follows its own settings alone, so that a seed gives the same tokens in any batch.
    for is_cut in (False, True):
        rows = [row for row in random_rows if (seqs[row].params.top_p < 1) == is_cut]
        if not rows:
            continue
        settings = [(r, seqs[r].params.temperature, seqs[r].params.top_p, seqs[r].rng.random()) for r in rows]
        row_numbers, temperature, top_p, uniform = upload(torch.tensor(settings), logits.device).T[:, :, None]
        indices = row_numbers.flatten().long()
        own = logits.index_select(0, indices).float()
        # Shifted first, so that a tiny temperature cannot overflow.
        probabilities = ((own - own.amax(-1, keepdim=True)) / temperature.clamp_min(1e-30)).softmax(-1)
        drawn = _draw_from_likeliest(probabilities, top_p, uniform) if is_cut else _draw(probabilities, uniform)
        token_ids.index_copy_(0, indices, drawn.squeeze(-1))
    return token_ids


def _draw(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling in the vocabulary's own order, which needs no sort."""
    mass = probabilities.cumsum(-1)
    # Above 0, which would pick the first token even if it had no chance.
    return _first_to_reach(mass, uniform.clamp_min(1e-30) * mass[:, -1:])


def _draw_from_likeliest(probabilities: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """The same, among the fewest likeliest tokens whose mass reaches `top_p`."""
    probabilities, order = probabilities.sort(dim=-1, descending=True, stable=True)
    mass = probabilities.cumsum(-1)
    last_kept = _first_to_reach(mass, top_p * mass[:, -1:])
    return order.gather(-1, _first_to_reach(mass, uniform * mass.gather(-1, last_kept)))


def _first_to_reach(mass: Tensor, target: Tensor) -> Tensor:
    # Clamped, so that one request's NaN cannot index out of range and take the whole device down.
    return torch.searchsorted(mass, target).clamp_max(mass.shape[-1] - 1)
