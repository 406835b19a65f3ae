"""Every backend against the plain reference, over random mixed batches."""

import random

import pytest
import torch

from instrumented_engine.attention import cpu
from instrumented_engine.attention.batch import Members, Segment, Shape
from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.reference import ReferenceAttention
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.attention.tiles import Cut, Tiling
from instrumented_engine.cpu_kernels.build import compile_library

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
KINDS_OF_LAYER = 8


def check(
    backend,
    seed,
    dtype=torch.float32,
    device="cpu",
    contexts=(0, 3, 40, 300),
    chunks=(1, 1, 1, 2, 19, 70),
    pad=False,
    heads=None,
):
    """A GPU compiles its kernels for each kind of layer, so there the seeds share a few.

    `heads` fixes the KV heads, the query heads of each, and their size.
    """
    kind, rng = random.Random(seed % KINDS_OF_LAYER if device != "cpu" else seed), random.Random(-seed)
    torch.manual_seed(seed)
    block_size, kv_heads, group = kind.choice([1, 5, 16]), kind.choice([1, 2]), kind.choice([1, 3, 4, 20])
    kv_heads, group, dim = heads or (kv_heads, group, kind.choice([8, 24, 64]))
    layer = LayerShape(kv_heads * group, kv_heads, dim)
    options = LayerOptions(dim**-0.5, window=kind.choice([None, 5, 64]), softcap=kind.choice([None, None, 1.5]))
    lengths = [(rng.choice(contexts), rng.choice(chunks)) for _ in range(rng.randint(1, 6))]
    num_blocks = 6 * ((max(contexts) + max(chunks)) // block_size + 1)
    blocks = rng.sample(range(num_blocks), num_blocks)
    members = Members.of(
        *(
            Segment(context, [0] * new, [blocks.pop() for _ in range(-(-(context + new) // block_size))])
            for context, new in lengths
        )
    )
    exact = members.shape()
    padded = Shape(*(size + 3 for size in exact)) if pad else exact
    contents = torch.randn(2, num_blocks + 1, kv_heads, block_size, dim).to(device, dtype)
    # As a model gives them: slices of one projection, or laid out by head.
    projected = torch.randn(padded.tokens, kv_heads * (group + 2), dim).to(device, dtype)
    projected = rng.choice([projected, projected.transpose(0, 1).contiguous().transpose(0, 1)])

    def run(kind, shape):
        cache = KVCache([layer], num_blocks, block_size, dtype, torch.device(device))
        cache.keys[0][:], cache.values[0][:] = contents
        encoder = BatchEncoder(cache, kind, len(lengths), num_blocks)
        inputs = projected[: shape.tokens].split([kv_heads * group, kv_heads, kv_heads], dim=1)
        output = encoder.attention(encoder.build(members, shape))(0, *inputs, options)
        assert output.isfinite().all()
        return output[: exact.tokens], cache.keys[0][:num_blocks], cache.values[0][:num_blocks]

    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(run(backend, padded), run(ReferenceAttention, exact), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("seed", range(30))
def test_pytorchs_fused_attention(device, seed):
    check(SdpaAttention, seed, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(40))
def test_the_c_kernel(seed, dtype):
    check(CpuAttention, seed, dtype, pad=seed % 2)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_the_c_kernel_at_each_vector_width(lanes, monkeypatch, several_threads):
    library = compile_library(f"-DLANES={lanes}")
    monkeypatch.setattr(cpu, "kernels", lambda _: library)
    for seed in range(15):
        check(CpuAttention, seed)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_the_triton_kernel_on_mixed_batches(triton_backend, device, seed, dtype):
    check(triton_backend, seed, dtype, device, contexts=(0, 3, 40, 150), chunks=(1, 1, 2, 19), pad=seed % 2)


@pytest.mark.parametrize("seed", range(8))
def test_the_triton_kernel_on_tiles_whose_keys_are_split(triton_backend, device, seed, monkeypatch):
    tiling = Tiling(Cut(1, most_splits=20, least_keys=16), Cut(4, most_splits=40, least_keys=16))
    monkeypatch.setattr("instrumented_engine.attention.triton_attention.choose_tiling", lambda *_: tiling)
    dtype = random.Random(seed).choice(list(TOLERANCES))
    check(triton_backend, seed, dtype, device, contexts=(3, 100, 300), chunks=(1, 1, 6), pad=seed % 2)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", range(KINDS_OF_LAYER))
def test_the_triton_kernel_on_long_contexts(gpu, triton_backend, dtype, kind):
    for seed in range(kind, 48, KINDS_OF_LAYER):
        check(triton_backend, seed, dtype, gpu, contexts=(0, 3, 300, 2000, 9000), pad=seed % 3)


@pytest.mark.parametrize("heads", [(8, 4, 128), (8, 2, 256)], ids=str)
@pytest.mark.parametrize("seed", [2, 5])
def test_the_triton_kernel_on_real_models_heads(triton_backend, device, heads, seed):
    if device == "cpu":
        check(triton_backend, seed, torch.bfloat16, contexts=(40,), chunks=(1, 19), heads=(1, *heads[1:]))
    else:
        check(triton_backend, seed, torch.bfloat16, device, contexts=(3000, 16_000), chunks=(1, 70, 300), heads=heads)
