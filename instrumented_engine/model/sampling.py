"""Picks each sequence's next token."""

import torch
from torch import Tensor

from instrumented_engine.scheduling.sequence import Sequence


def sample(logits: Tensor, seqs: list[Sequence]) -> list[int]:
    """`logits` is (sequences, vocabulary)."""
    token_ids = logits.argmax(-1)
    rows = [row for row, seq in enumerate(seqs) if seq.params.temperature > 0]
    if rows:
        settings = [(seqs[r].params.temperature, seqs[r].params.top_p, seqs[r].rng.random()) for r in rows]
        temperature, top_p, uniform = torch.tensor(settings, device=logits.device).T[:, :, None]
        token_ids[rows] = _draw(logits[rows].float(), temperature, top_p, uniform)
    return token_ids.tolist()


def _draw(logits: Tensor, temperature: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling from the fewest likeliest tokens whose mass reaches `top_p`."""
    # Shifted first, so that a tiny temperature cannot overflow.
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.clamp_min(1e-30)
    probabilities, order = scaled.softmax(-1).sort(dim=-1, descending=True, stable=True)
    mass = probabilities.cumsum(-1)
    last_kept = torch.searchsorted(mass, top_p * mass[:, -1:])
    rank = torch.searchsorted(mass, uniform * mass.gather(-1, last_kept))
    return order.gather(-1, rank).squeeze(-1)
