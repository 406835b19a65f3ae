"""One engine, loaded once, that times each list of prompts on its input. It may run in another environment."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable

OUTPUT_TOKENS = 64
ANSWER_MARK = "contender:"  # Libraries write to standard output too.

Generate = Callable[[list[list[int]]], list[list[int]]]


def ours(model: str, dtype: str, *, compiled: bool) -> Generate:
    import instrumented_engine as ie

    engine = ie.Engine(ie.load_model(model, dtype=dtype, compile=compiled), ie.EngineConfig(num_blocks=1024))
    params = ie.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    return lambda prompts: [completion.token_ids for completion in engine.generate(prompts, params)]


def transformers_generate(model: str, dtype: str, *, compiled: bool) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    generate = network.to(device).generate
    assert not isinstance(generate, torch.Tensor)

    def run(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        lengths = {"max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        output = generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return list(output[:, ids.shape[1] :].tolist())

    return run


def vllm(model: str, dtype: str, *, compiled: bool) -> Generate:
    # Without these it contacts outside addresses, and on a CPU leaves a core unused.
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    os.environ.update(quiet, VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_OMP_THREADS_BIND=cores)
    library = importlib.import_module("vllm")
    options = {"max_model_len": 1024, "gpu_memory_utilization": 0.3, "skip_tokenizer_init": True}
    engine = library.LLM(model, dtype=dtype, enforce_eager=not compiled, **options)
    params = library.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True, temperature=0, detokenize=False)

    def run(prompts: list[list[int]]) -> list[list[int]]:
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return run


def main(name: str, model: str, dtype: str) -> None:
    start = {"tracekit": ours, "generate": transformers_generate, "vLLM": vllm}[name.split()[0]]
    generate = start(model, dtype, compiled=name.endswith("compiled"))
    for line in sys.stdin:
        prompts = json.loads(line)
        start_s = time.perf_counter()
        outputs = generate(prompts)
        seconds = time.perf_counter() - start_s
        assert [len(output) for output in outputs] == [OUTPUT_TOKENS] * len(prompts)
        print(f"\n{ANSWER_MARK}{seconds}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
