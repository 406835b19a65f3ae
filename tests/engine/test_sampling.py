from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import instrumented_engine as ie
from instrumented_engine.model.sampling import sample
from instrumented_engine.scheduling.sequence import Sequence

LOGITS = torch.tensor([0.1, 0.6, 0.05, 0.25]).log()
DRAWS = 4000


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0.0, 1.0, {1: 1.0}),
        (1e-40, 1.0, {1: 1.0}),
        (1.0, 1.0, {0: 0.1, 1: 0.6, 2: 0.05, 3: 0.25}),
        (1.0, 0.8, {1: 0.6 / 0.85, 3: 0.25 / 0.85}),
        (1.0, 0.01, {1: 1.0}),
        (0.5, 0.9, {1: 0.36 / 0.4225, 3: 0.0625 / 0.4225}),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(temperature, top_p, expected):
    params = [ie.SamplingParams(temperature=temperature, top_p=top_p, seed=seed) for seed in range(DRAWS)]
    counts = Counter(sample(LOGITS.expand(DRAWS, -1), [Sequence(0, [0], one) for one in params]).tolist())
    assert {token: number / DRAWS for token, number in counts.items()} == pytest.approx(expected, abs=0.025)


def test_only_the_rows_with_a_top_p_are_sorted_and_no_row_depends_on_the_others(device):
    class Sorts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            if operator.overloadpacket is torch.ops.aten.sort:
                sorted_rows.append(len(args[0]))
            return operator(*args, **kwargs or {})

    def draw(top_ps):
        seqs = [Sequence(0, [0], ie.SamplingParams(temperature=1, top_p=p, seed=n)) for n, p in enumerate(top_ps)]
        with Sorts():
            return sample(logits, seqs).tolist()

    logits, sorted_rows = torch.randn(4, 1000, device=device), []
    whole = draw([1, 1, 1, 1])
    assert sorted_rows == []
    assert draw([1, 1, 1, 0.5])[:3] == whole[:3]
    assert sorted_rows == [1]


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_a_token_with_no_chance_is_never_drawn(uniform):
    seq = Sequence(0, [0], ie.SamplingParams(temperature=1))
    seq.rng.random = lambda: uniform
    assert sample(torch.tensor([[0.0, 0.5, 0.5, 0.0]]).log(), [seq]).item() in (1, 2)


def test_a_seed_gives_the_same_tokens_alone_or_in_a_crowded_batch(tiny_model):
    def generate(seeds, **settings):
        with ie.Engine(tiny_model, ie.EngineConfig(block_size=4, **settings)) as engine:
            params = [ie.SamplingParams(max_tokens=12, temperature=0.1, seed=seed) for seed in seeds]
            streams = [engine.submit("hello there", one) for one in params]
            return [stream.result().token_ids for stream in streams]

    (alone,) = generate([1], num_blocks=50)
    other, crowded = generate([2, 1], num_blocks=7, token_budget=5)
    assert crowded == alone != other
