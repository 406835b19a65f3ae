"""Picks each sequence's next token."""

import torch
from torch import Tensor

from instrumented_engine.attention.batch import upload
from instrumented_engine.scheduling.sequence import Sequence


def sample(logits: Tensor, seqs: list[Sequence]) -> Tensor:
    """`logits` is (sequences, vocabulary). The tokens stay on the device, and nothing here waits for it."""
    token_ids = logits.max(-1).indices
    rows = [row for row, seq in enumerate(seqs) if seq.params.temperature > 0]
    if rows:
        settings = [(r, seqs[r].params.temperature, seqs[r].params.top_p, seqs[r].rng.random()) for r in rows]
        row_numbers, temperature, top_p, uniform = upload(torch.tensor(settings), logits.device).T[:, :, None]
        indices = row_numbers.flatten().long()
        token_ids.index_copy_(0, indices, _draw(logits.index_select(0, indices).float(), temperature, top_p, uniform))
    return token_ids


def _draw(logits: Tensor, temperature: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling from the fewest likeliest tokens whose mass reaches `top_p`."""
    # Shifted first, so that a tiny temperature cannot overflow.
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.clamp_min(1e-30)
    probabilities, order = scaled.softmax(-1).sort(dim=-1, descending=True, stable=True)
    mass = probabilities.cumsum(-1)
    # Clamped, so that one request's NaN cannot index out of range and take the whole device down.
    last = logits.shape[-1] - 1
    last_kept = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_max(last)
    rank = torch.searchsorted(mass, uniform * mass.gather(-1, last_kept)).clamp_max(last)
    return order.gather(-1, rank).squeeze(-1)
