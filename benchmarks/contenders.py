"""One engine, loaded once, that times each list of prompts on its input. It may run in another environment."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

OUTPUT_TOKENS = 64
ANSWER_MARK = "contender:"  # Libraries write to standard output too.

Generate = Callable[[list[list[int]]], list[list[int]]]


def ours(model: str, dtype: str, *, compiled: bool) -> Generate:
    import instrumented_engine as ie

    return generating_on(
        ie.Engine(ie.load_model(model, dtype=dtype, compile=compiled), ie.EngineConfig(num_blocks=1024))
    )


def generating_on(engine: Any) -> Generate:
    import instrumented_engine as ie

    params = ie.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    return lambda prompts: [completion.token_ids for completion in engine.generate(prompts, params)]


def transformers_generate(model: str, dtype: str, *, compiled: bool) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    network: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return generating_with(network.to("cuda" if torch.cuda.is_available() else "cpu"))


def generating_with(network: Any) -> Generate:
    import torch

    def run(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=network.device)
        lengths = {"max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        output = network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return list(output[:, ids.shape[1] :].tolist())

    return run


def vllm(model: str, dtype: str, *, compiled: bool, **settings: Any) -> Generate:
    # Without these it contacts outside addresses, and on a CPU leaves a core unused.
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    os.environ.update(quiet, VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND=cores)
    library = importlib.import_module("vllm")
    options = {"max_model_len": 1024, "gpu_memory_utilization": 0.3, "skip_tokenizer_init": True}
    engine = library.LLM(model, dtype=dtype, enforce_eager=not compiled, **options | settings)
    params = library.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0, detokenize=False)

    def run(prompts: list[list[int]]) -> list[list[int]]:
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return run


def main(name: str, model: str, dtype: str, settings_json: str) -> None:
    starts: dict[str, Callable[..., Generate]] = {"tracekit": ours, "generate": transformers_generate, "vLLM": vllm}
    generate = starts[name.split()[0]](model, dtype, compiled=name.endswith("compiled"), **json.loads(settings_json))
    for line in sys.stdin:
        prompts = json.loads(line)
        start_s = time.perf_counter()
        outputs = generate(prompts)
        seconds = time.perf_counter() - start_s
        assert [len(output) for output in outputs] == [OUTPUT_TOKENS] * len(prompts)
        print(f"\n{ANSWER_MARK}{seconds}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
