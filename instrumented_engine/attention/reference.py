"""The slow, obvious backend that every fast one is tested against."""

import torch
from torch import Tensor

from instrumented_engine.attention.interface import Backend, LayerOptions


class ReferenceAttention(Backend):
    name = "reference"

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        group_size = query.shape[1] // keys.shape[1]
        rows: list[Tensor] = []
        for segment in self.batch.members.segments():
            own_keys, own_values = (
                cache[list(segment.block_table)].transpose(1, 2).flatten(0, 1).repeat_interleave(group_size, dim=1)
                for cache in (keys, values)
            )
            for position in range(segment.context_tokens, segment.kv_tokens):
                seen = slice(max(0, position + 1 - options.window) if options.window else 0, position + 1)
                scores = torch.einsum("hd,khd->hk", query[len(rows)].float(), own_keys[seen].float())
                scores = scores * options.scale
                if options.softcap:
                    scores = torch.tanh(scores / options.softcap) * options.softcap
                rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), own_values[seen].float()))
        return torch.stack(rows).to(query.dtype)
