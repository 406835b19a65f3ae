"""Linear layers that read the same input, as a layer's query, key and value do, become one matrix product.

They are found by watching the model run, and its own code goes on calling each, so this holds for any architecture.
"""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn

from instrumented_engine.attention.batch import Tokens
from instrumented_engine.model.forward import packed_logits
from instrumented_engine.model.self_checks import blend


class _Product:
    def __init__(self, layers: list[nn.Linear]) -> None:
        self.weight, self.bias = side_by_side(layers)
        self.latest: tuple[Tensor, Tensor] | None = None
        """Its input and its output, from the first share's call to the last's."""


class ProjectionShare(nn.Module):
    """One layer's columns of a merged product."""

    def __init__(self, stock: nn.Linear, product: _Product, start: int) -> None:
        super().__init__()
        self._product, self._start, self._end = product, start, start + stock.out_features
        stock.weight.data = product.weight[self._start : self._end]  # So that the weights are not held twice.
        self.weight, self.bias = stock.weight, stock.bias

    def forward(self, inputs: Tensor) -> Tensor:
        product = self._product
        latest = product.latest  # Read once: another engine's thread may be in this layer too.
        if latest is None or latest[0] is not inputs:
            latest = inputs, nn.functional.linear(inputs, product.weight, product.bias)
        product.latest = latest if self._end < len(product.weight) else None
        return latest[1][..., self._start : self._end]


def merge_projections(network: Any, check: Callable[[], None]) -> None:
    """Changes nothing if `check` raises."""
    names = {module: name for name, module in network.named_modules()}
    groups = _groups(network)
    try:
        for layers in groups:
            product = _Product(layers)
            starts = accumulate((layer.out_features for layer in layers), initial=0)
            for layer, start in zip(layers, starts, strict=False):
                network.set_submodule(names[layer], ProjectionShare(layer, product, start))
        check()
    except Exception:
        for layer in (layer for layers in groups for layer in layers):
            network.set_submodule(names[layer], layer)
        raise


def side_by_side(layers: list[nn.Linear]) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one layer whose output is theirs, one after another."""
    weight = torch.cat([layer.weight.detach() for layer in layers])
    biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias.detach() for layer in layers]
    return weight, torch.cat(biases) if any(layer.bias is not None for layer in layers) else None


def _groups(network: Any) -> list[list[nn.Linear]]:
    """Layers that are each called once, in a row, on the very same tensor."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    linears = [module for module in network.modules() if type(module) is nn.Linear]
    hooks = [layer.register_forward_pre_hook(lambda layer, args: calls.append((layer, args[0]))) for layer in linears]
    try:
        packed_logits(network, Tokens.prompt([0, 0], network.device), blend)
    finally:
        for hook in hooks:
            hook.remove()
    times_called = Counter(layer for layer, _ in calls)
    runs = ([layer for layer, _ in run] for _, run in groupby(calls, key=lambda call: id(call[1])))
    return [layers for layers in runs if len(layers) > 1 and all(times_called[layer] == 1 for layer in layers)]
