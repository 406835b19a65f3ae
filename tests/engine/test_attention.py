"""Every backend against the plain reference, over random mixed batches."""

import random

import pytest
import torch

from instrumented_engine.attention import cpu
from instrumented_engine.attention.batch import Batch, Segment
from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.attention.reference import ReferenceAttention
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.cpu_kernels.build import compile_library

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check(backend, seed, dtype=torch.float32, device="cpu", contexts=(0, 3, 40, 300), chunks=(1, 1, 1, 2, 19, 70)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    block_size, kv_heads, group = rng.choice([1, 5, 16]), rng.choice([1, 2]), rng.choice([1, 3, 4, 20])
    dim = rng.choice([8, 24, 64])
    lengths = [(rng.choice(contexts), rng.choice(chunks)) for _ in range(rng.randint(1, 6))]
    num_blocks = 2500 // block_size
    blocks = rng.sample(range(num_blocks), num_blocks)
    segments = [
        Segment(context, [0] * new, [blocks.pop() for _ in range(-(-(context + new) // block_size))])
        for context, new in lengths
    ]
    batch = Batch.build(segments, block_size, torch.device(device))
    caches = torch.randn(2, num_blocks, kv_heads, block_size, dim).to(device, dtype)
    # As a model gives them: slices of one projection, or laid out by head.
    heads = torch.randn(len(batch.slots), kv_heads * (group + 2), dim).to(device, dtype)
    heads = rng.choice([heads, heads.transpose(0, 1).contiguous().transpose(0, 1)])
    query, key, value = heads.split([kv_heads * group, kv_heads, kv_heads], dim=1)
    options = LayerOptions(dim**-0.5, window=rng.choice([None, 5, 64]), softcap=rng.choice([None, None, 1.5]))

    def run(kind):
        attention, (keys, values) = kind(batch, block_size), caches.clone()
        attention.store(keys, key)
        attention.store(values, value)
        return attention.attend(query, keys, values, options), keys, values

    torch.testing.assert_close(run(backend), run(ReferenceAttention), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(30))
def test_pytorchs_fused_attention(device, seed):
    check(SdpaAttention, seed, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(40))
def test_the_c_kernel(seed, dtype):
    check(CpuAttention, seed, dtype)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_c_kernel_at_each_vector_width(lanes, monkeypatch, several_threads):
    library = compile_library(f"-DLANES={lanes}")
    monkeypatch.setattr(cpu, "kernels", lambda _: library)
    for seed in range(15):
        check(CpuAttention, seed)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_the_triton_kernel_on_mixed_batches(triton_backend, device, seed, dtype):
    check(triton_backend, seed, dtype, device, contexts=(0, 3, 40, 150), chunks=(1, 1, 2, 19))


@pytest.mark.parametrize("seed", range(8))
def test_the_triton_kernel_on_decodes_whose_keys_are_split(triton_backend, device, seed):
    check(triton_backend, seed, random.Random(seed).choice(list(TOLERANCES)), device, chunks=(1,))


def test_the_triton_kernel_on_decodes_that_are_not(triton_backend, device, monkeypatch):
    monkeypatch.setattr("instrumented_engine.attention.triton_kernel._BUSY_PROGRAMS", 1)
    for seed in range(4):
        check(triton_backend, seed, device=device, chunks=(1,))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_triton_kernel_on_long_contexts(gpu, triton_backend, dtype):
    for seed in range(50):
        check(triton_backend, seed, dtype, gpu)


def test_a_batch_says_where_each_token_goes():
    batch = Batch.build([Segment(3, [7, 8], [5, 2], samples=False), Segment(0, [9], [1])], 4, torch.device("cpu"))
    assert [tensor.tolist() for tensor in batch[1:]] == [
        *([7, 8, 9], [3, 4, 0], [23, 8, 4]),
        *([2], [0, 2, 3], [5, 1], [0, 2], [5, 2, 1]),
    ]
