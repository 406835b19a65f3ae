"""Describes the vLLM that we are inside, and starts the tracer that our own engine uses."""

import logging
import os
import time
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

from instrumented_engine.config import ServerTrace
from instrumented_engine.errors import first_line
from instrumented_engine.rotation import Rotation
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.resource import describe_process
from instrumented_engine.telemetry.tracer import Tracer
from instrumented_engine.vllm_plugin.waiting import most_running

TESTED_VERSIONS = ("0.32", "0.36")


def start_tracer(scheduler: Any, logger: logging.Logger) -> Tracer:
    version = import_module("vllm").__version__
    if ".".join(version.split(".")[:2]) not in TESTED_VERSIONS:
        words = "tracekit: the plug-in was tested with vLLM %s, not %s; check its counts against vLLM's /metrics"
        logger.warning(words, " and ".join(TESTED_VERSIONS), version)
    backend = _backend(scheduler.vllm_config, logger)
    folder = os.environ.get("TRACEKIT_SPANS_DIR") or (None if backend else "tracekit-spans")
    run_name, rotation = os.environ.get("TRACEKIT_RUN_NAME") or "vllm", Rotation.from_environment()
    path = Path(folder) / _file_name(run_name, rotation) if folder else None
    detail: Any = os.environ.get("TRACEKIT_DETAIL") or "full"
    trace = ServerTrace(path, run_name, detail, rotation=rotation if rotation.is_asked_for else None)
    facts = {**_describe(scheduler), "tracekit.engine.version": version}
    resource, rank = describe_process("vllm", trace, facts, version), facts.get("tracekit.engine.data_parallel_rank")
    if rank and resource["service.instance.id"] != resource["tracekit.instance.life"]:
        resource["service.instance.id"] += f"-dp{rank}"  # All ranks read the same variable.
    tracer = Tracer(trace, resource, find_backend=lambda: backend)
    files = rotation.pattern(path) if path and trace.rotation else path
    logger.info("tracekit: spans go to %s", " and ".join(str(to) for to in (files, backend and backend.name) if to))
    return tracer


def _backend(config: Any, logger: logging.Logger) -> OtlpSettings | None:
    try:
        return OtlpSettings.inside_vllm(_setting(config, "observability_config.otlp_traces_endpoint"))
    except Exception as error:
        logger.warning("tracekit: spans go only to a file: %s", first_line(error))
        return None


def _setting(config: Any, path: str) -> Any:
    """None if that part of vLLM is not in use, or this version lacks it."""
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def _file_name(run_name: str, rotation: Rotation) -> str:
    if rotation.is_asked_for:  # Named after the run, so that it deletes no other run's files.
        return "vllm.jsonl" if run_name == "vllm" else f"vllm-{quote(run_name, safe='', errors='replace')[:150]}.jsonl"
    # A new name each time, so that neither a restart nor a second engine overwrites the incident.
    return f"vllm-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl"


def _describe(scheduler: Any) -> dict[str, Any]:
    config = scheduler.vllm_config
    settings = {
        "name": "vllm",
        "role": "colocated",
        "policy": "decode_first" if config.scheduler_config.policy == "fcfs" else "other",
        "token_budget": scheduler.max_num_scheduled_tokens,
        "max_seqs": most_running(scheduler),
        "block_size": scheduler.block_size,
        "num_blocks": scheduler.kv_cache_config.num_blocks - 1,  # One is kept as padding.
        "chunked_prefill": bool(config.scheduler_config.enable_chunked_prefill),
        "prefix_caching": bool(config.cache_config.enable_prefix_caching),
        "max_context_tokens": config.model_config.max_model_len,
        "overlaps_steps": bool(config.scheduler_config.async_scheduling),
        "pipeline_stages": _setting(config, "parallel_config.pipeline_parallel_size"),
        "data_parallel_rank": _setting(config, "parallel_config.data_parallel_index"),
        "speculation": _setting(config, "speculative_config.method"),
        "draft_tokens": _setting(config, "speculative_config.num_speculative_tokens"),
        "max_adapters": _setting(config, "lora_config.max_loras"),
        "kv_connector": _setting(config, "kv_transfer_config.kv_connector"),
    }
    # In a pipeline, the scheduler may know only one stage's layers.
    token_bytes = None if (settings["pipeline_stages"] or 1) > 1 else _kv_bytes_per_token(scheduler)
    facts = {
        "tracekit.model.kv_bytes_per_token": token_bytes,
        "gen_ai.request.model": config.model_config.model,
        "tracekit.model.dtype": str(config.model_config.dtype).removeprefix("torch."),
        **{f"tracekit.engine.{name}": setting for name, setting in settings.items()},
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def _kv_bytes_per_token(scheduler: Any) -> int | None:
    """Newer versions size a group of layers, and older ones a layer. It is not worth losing the trace for."""
    block_bytes = sum(
        _setting(group, "page_size_bytes")
        or (_setting(group, "kv_cache_spec.page_size_bytes") or 0) * len(group.layer_names)
        for group in scheduler.kv_cache_config.kv_cache_groups
    )
    return block_bytes // scheduler.block_size or None
