"""What a step at Llama 3.1 8B's shape asks of a GPU and of the host, counted on the meta device with no GPU."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import instrumented_engine as ie
from benchmarks import host_time
from benchmarks.earlier import checked_out
from benchmarks.inductor_for_cuda import cuda_program
from benchmarks.models import llama_8b_config
from benchmarks.reporting import describe_machine, markdown_table
from benchmarks.simulation import make_limits
from instrumented_engine.attention import triton_kernels
from instrumented_engine.attention.batch import Batch, Members, Segment
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.triton_attention import TritonAttention
from instrumented_engine.model.compilation import compile_layers
from instrumented_engine.model.forward import ATTENTION_NAME, packed_logits
from instrumented_engine.model.graphs import StepGraphs
from instrumented_engine.model.merging import merge_projections
from instrumented_engine.model.sampling import sample
from instrumented_engine.model.self_checks import decoder_layers
from instrumented_engine.model.tuning import CUDA_GRAPHS
from instrumented_engine.scheduling.sequence import Sequence

STEPS = {"32 decodes": [1] * 32, "32 decodes and a chunk of 100": [1] * 32 + [100]}

_CONTEXT_TOKENS = (8192, 32_768)
_META = torch.device("meta")
_NO_KERNEL = {"empty", "empty_like", "new_empty", "_unsafe_view"}
_INDUCTOR_LAUNCH = re.compile(r"^\s*(triton_\w+\.run|extern_kernels\.\w+|\w+ = torch\.ops\.aten\.\S+)\(", re.MULTILINE)


class Counter(TorchDispatchMode):
    """Takes an operator of torch's for one launch, unless it only makes a view or allocates."""

    launches = 0
    is_paused = False

    def add(self, *_: object, **__: object) -> None:
        self.launches += 1

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = operator.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = operator(*args, **kwargs or {})
            if not (self.is_paused or operator.is_view or operator.overloadpacket.__name__ in _NO_KERNEL):
                self.add()
        return result

    @contextmanager
    def with_triton(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kernel in (triton_kernels.store_kv, triton_kernels.attend_piece, triton_kernels.merge_splits):
                stack.enter_context(mock.patch.object(kernel, "run", self.add))
            yield


def main(against: str | None = None, rounds: int = 3) -> None:
    """`against` is a commit whose host time is measured too."""
    print(f"{describe_machine()}\n")
    counts = count_launches(llama_8b_config())
    print(markdown_table(["Launches", *STEPS], ([name, *row] for name, row in counts.items())))
    code = {"now": Path(__file__).parents[1]} | ({f"at {against}": checked_out(against)} if against else {})
    for context_tokens in _CONTEXT_TOKENS:
        print(f"\n{_host_table(code, context_tokens, rounds)}")


def _host_table(code: dict[str, Path], context_tokens: int, rounds: int) -> str:
    turns = [{name: _host_ns(folder, context_tokens) for name, folder in code.items()} for _ in range(rounds)]
    cases, last = list(turns[0]["now"]), list(code)[-1]

    def cells(name: str, case: str) -> tuple[str, str]:
        ratios = [turn[name][case] / turn[last][case] for turn in turns]
        spread = "" if name == last else f" ({min(ratios):.2f} to {max(ratios):.2f})"
        median_us = statistics.median(turn[name][case] for turn in turns) / 1e3
        return f"{median_us:,.0f}", f"{statistics.median(ratios):.2f}{spread}"

    title = f"Preparing {host_time.SEQS} decodes of {context_tokens:,} tokens"
    headers = [title, *(text for case in cases for text in (f"{case}: µs", "ratio"))]
    return markdown_table(headers, ([name, *(c for case in cases for c in cells(name, case))] for name in code))


def count_launches(config: Any) -> dict[str, list[int]]:
    with _META:
        network = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION_NAME, dtype=torch.bfloat16)
    network.eval().requires_grad_(False)
    layers = [LayerShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)]
    cache = KVCache(layers * config.num_hidden_layers, 64, 16, torch.bfloat16, _META)
    encoder = BatchEncoder(cache, TritonAttention, max_seqs=64, longest_table=64)
    steps = [Members.of(*(Segment(500, [0] * new, [0] * 40) for new in lengths)) for lengths in STEPS.values()]
    batches = [encoder.build(members) for members in steps]

    def forward(batch: Batch) -> torch.Tensor:
        return packed_logits(network, batch.tokens, encoder.attention(batch))

    counts = {"Forward pass, stock layers": [_count_eager(partial(forward, batch)) for batch in batches]}
    merge_projections(network, check=lambda: None)  # There are no values to check.
    outside = [_count_eager(partial(forward, batch), except_in=decoder_layers(network)) for batch in batches]
    counts["By the host: inputs, one replay, sampling, reading tokens"] = [
        _count_replay(forward, encoder, m) for m in steps
    ]
    compile_layers(network, check=lambda: None, report_failure=print)
    inside = [_count_compiled(partial(forward, batch)) for batch in batches]
    counts["Forward pass, tuned: what a graph holds"] = list(map(sum, zip(outside, inside, strict=True)))
    return dict(sorted(counts.items(), key=lambda row: -row[1][0]))


def _count_eager(work: Callable[[], object], except_in: Any = ()) -> int:
    """The attention kernels count wherever they are launched."""
    counter = Counter()
    with ExitStack() as stack:
        for layer in except_in:
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(counter, "is_paused", True)))
            stack.enter_context(layer.register_forward_hook(lambda *_: setattr(counter, "is_paused", False)))
        with counter.with_triton(), counter:
            work()
    return counter.launches


def _count_compiled(work: Callable[[], object]) -> int:
    """The launches in Inductor's own program for CUDA, for each call of a layer."""
    counter = Counter()

    def backend(traced: torch.fx.GraphModule, _: object) -> Callable[..., object]:
        programs: list[str] = []

        def run(*inputs: object) -> object:
            if not programs:
                programs.append(cuda_program(traced, list(inputs)).partition("def call(")[2])
            counter.launches += len(_INDUCTOR_LAUNCH.findall(programs[0]))
            return traced(*inputs)

        return run

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        work()
    return counter.launches


@torch.inference_mode()
def _count_replay(forward: Callable[[Batch], torch.Tensor], encoder: BatchEncoder, members: Members) -> int:
    counter, limits, needed = Counter(), make_limits(), members.shape()
    shapes = CUDA_GRAPHS.prompt_shapes(limits) if needed.chunks else CUDA_GRAPHS.decode_shapes(limits)
    with counter.with_triton():
        graphs = StepGraphs(forward, encoder, lambda _: counter.add, shapes)
    counter.launches = 0
    with counter:
        # Its tables are new to the device, so sending blocks is counted.
        replay = graphs.load(members._replace(block_tables=[list(table) for table in members.block_tables]), needed)
        assert replay
        sample(replay(), [Sequence(0, [0], ie.SamplingParams())] * needed.sampled)
    return counter.launches + 1  # The meta device has no tokens to read.


def _host_ns(code: Path, context_tokens: int) -> dict[str, float]:
    command = [sys.executable, "-P", host_time.__file__, str(context_tokens)]
    environment = os.environ | {"PYTHONPATH": str(code), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return dict(json.loads(subprocess.check_output(command, env=environment)))


if __name__ == "__main__":
    typer.run(main)
