import random

import pytest
import torch

from instrumented_engine.attention.interface import LayerOptions, Segment
from instrumented_engine.attention.reference import ReferenceAttention
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.model.packed_linear import PackedLinear, pack_linear_layers


@pytest.mark.parametrize("seed", range(40))
def test_the_batched_path_equals_the_reference_on_mixed_batches(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    block_size, kv_heads = rng.choice([1, 4, 16]), rng.choice([1, 2, 4])
    lengths = [(rng.choice([0, 3, 40, 300]), rng.choice([1, 1, 1, 2, 19])) for _ in range(rng.randint(1, 6))]
    blocks = rng.sample(range(2000), 2000)
    segments = [
        Segment(context, new, [blocks.pop() for _ in range(-(-(context + new) // block_size))])
        for context, new in lengths
    ]
    keys, values = torch.randn(2, 2000, block_size, kv_heads, 8)
    query = torch.randn(4, sum(new for _, new in lengths), 8).transpose(0, 1)
    options = LayerOptions(0.3, window=rng.choice([None, 5, 64]), softcap=rng.choice([None, None, 1.5]))

    fast, slow = (
        backend(segments, block_size, query.device)(query, keys, values, options)
        for backend in (SdpaAttention, ReferenceAttention)
    )
    torch.testing.assert_close(fast, slow, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rows", [0, 1, 5, 100])
@torch.inference_mode()
def test_packed_weights_equal_plain_ones(rows):
    network = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 8, bias=False))
    inputs = torch.randn(1, rows, 24)
    expected = network(inputs)
    pack_linear_layers(network)
    if not isinstance(network[0], PackedLinear):
        pytest.skip("this build of torch has no oneDNN")
    torch.testing.assert_close(network(inputs), expected)
