"""Run in vLLM's environment: its real scheduler under the plug-in, with made-up tokens in place of a model.

So it needs none of vLLM's compiled code, and any version's source will do. It writes each mode's spans, and what truly
happened, into the folder that it is given.
"""

import json
import os
import random
import sys
import time
from collections import Counter, deque
from pathlib import Path
from types import SimpleNamespace as Bag

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from instrumented_engine.config import DEFAULT_MODEL

BLOCK, REMOTE_TOKENS, FETCH_TURNS = 32, 64, 5
FETCHES = Counter()
CONNECTOR = {"kv_connector": "SlowConnector", "kv_connector_module_path": "__main__", "kv_role": "kv_consumer"}
MODES = {
    "speculation": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}},
    "asynchronous": {},
    "pipeline": {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp"},
    "adapters": {"enable_lora": True, "max_loras": 1},
    "connector": {"kv_transfer_config": KVTransferConfig(**CONNECTOR)},
}


class SlowConnector(KVConnectorBase_V1):
    """It has the start of every prompt, beyond what is cached, and takes a few turns to fetch it."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (0, False) if request.num_preemptions else (REMOTE_TOKENS, True)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            FETCHES[request.request_id] = FETCH_TURNS

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None


def one_layer():
    sizes = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float32}
    if hasattr(kv, "KVCacheGroupSpec"):
        return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**sizes))
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheGroup({"layer": kv.AttentionSpec(**sizes)}, manager, BLOCK)


def make_scheduler(mode):
    plugin = "instrumented_engine.vllm_plugin.TracedScheduler"
    limits = {"max_model_len": 256, "block_size": BLOCK, "max_num_batched_tokens": 256, "max_num_seqs": 16}
    config = EngineArgs(model=DEFAULT_MODEL, scheduler_cls=plugin, **limits, **MODES[mode]).create_engine_config()
    config.scheduler_config.async_scheduling = mode == "asynchronous"
    num_blocks = config.cache_config.num_gpu_blocks = 20 if mode in ("speculation", "asynchronous") else 200
    cache = kv.KVCacheConfig(num_blocks, [], [one_layer()])
    parts = {"kv_cache_config": cache, "structured_output_manager": StructuredOutputManager(config)}
    return config.scheduler_config.get_scheduler_cls()(vllm_config=config, block_size=BLOCK, **parts), config


def make_request(number, mode, rng):
    adapter = LoRARequest(f"a{number % 2}", 1 + number % 2, "unused") if mode == "adapters" else None
    params = SamplingParams(max_tokens=60, ignore_eos=True, extra_args={"user": "acme"})
    prompt = [1] * BLOCK + rng.choices(range(2, 1000), k=70)
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request(f"r{number}", prompt, params, None, lora_request=adapter, block_hasher=hasher)


def made_up_output(scheduler, batch, rng):
    """Called as the batch is scheduled, while each request still says whether this is only a chunk."""
    ids, drafts = list(batch.num_scheduled_tokens), batch.scheduled_spec_decode_tokens
    counts = [
        0 if scheduler.requests[id].is_prefill_chunk else 1 + rng.randint(0, len(drafts.get(id, ()))) for id in ids
    ]
    FETCHES.subtract(list(FETCHES))
    landed = {id for id, turns in FETCHES.items() if turns == 0}
    extras = {"kv_connector_output": KVConnectorOutput(finished_recving=landed)} if landed else {}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        extras["req_id_to_index"] = {id: index for index, id in enumerate(ids)}
    return ModelRunnerOutput(req_ids=ids, sampled_token_ids=[[5] * count for count in counts], **extras)


def drive(mode):
    (scheduler, config), rng = make_scheduler(mode), random.Random(0)
    requests, in_flight, truth = [], deque(), Bag(cached_tokens=0, remote_tokens=0)
    while len(requests) < 12 or in_flight or scheduler.has_requests():
        if len(requests) < 12 and rng.random() < 0.3:
            requests.append(make_request(len(requests), mode, rng))
            scheduler.add_request(requests[-1])
        batch = scheduler.schedule()
        in_flight.append((batch, made_up_output(scheduler, batch, rng)))
        time.sleep(0.002)
        while in_flight and (len(in_flight) == config.max_concurrent_batches or not batch.num_scheduled_tokens):
            for outputs in scheduler.update_from_output(*in_flight.popleft()).values():
                for stats in filter(None, (output.prefill_stats for output in outputs.outputs)):
                    truth.cached_tokens += stats.num_local_cached_tokens
                    truth.remote_tokens += stats.num_external_cached_tokens
        if mode == "speculation":
            ids = [request.request_id for request in scheduler.running]
            scheduler.update_draft_token_ids(DraftTokenIds(ids, [[5, 5, 5] for _ in ids]))
    scheduler.shutdown()
    truth.output_tokens = sum(request.num_output_tokens for request in requests)
    truth.preemptions = sum(request.num_preemptions for request in requests)
    return vars(truth)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    init_none_hash(sha256)
    type(current_platform).check_and_update_config = staticmethod(lambda _: None)  # No device is used.
    for mode in MODES:
        os.environ["TRACEKIT_SPANS_DIR"] = str(folder / mode)
        (folder / f"{mode}.truth").write_text(json.dumps(drive(mode)))
