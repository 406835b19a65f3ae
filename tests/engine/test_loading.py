import json
import socket

import huggingface_hub
import pytest
from transformers import AutoConfig

import instrumented_engine as ie
from tests.support.tiny_models import save_tiny


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("vit", "not a causal language model"),
        ("mamba", "attention interface"),
        ("deepseek_v3", "not supported"),
        ("qwen3_next", "not supported"),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name_from_its_config(tmp_path, model_type, reason):
    AutoConfig.for_model(model_type, architectures=["SomeNetwork"]).save_pretrained(tmp_path)
    with pytest.raises(ie.EngineError, match=f"SomeNetwork.*{reason}"):
        ie.load_model(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [("gpt_oss", {"num_local_experts": 4}, "GptOssForCausalLM.*sinks"), ("bert", {}, "Bert.*not supported")],
)
def test_what_only_a_forward_pass_reveals_is_refused_too(tmp_path, model_type, overrides, message):
    with pytest.raises(ie.EngineError, match=message):
        ie.load_model(save_tiny(tmp_path, model_type, **overrides))


def test_remote_code_does_not_run_unless_asked_for(tmp_path):
    config = {"model_type": "home_made", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ie.EngineError, match="--trust-remote-code"):
        ie.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_missing_weights_is_not_filled_with_random_ones(tmp_path):
    config_file = save_tiny(tmp_path, "llama") / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"num_hidden_layers": 3}))
    with pytest.raises(ie.EngineError, match=r"no weights for model\.layers\.2"):
        ie.load_model(tmp_path)


def test_a_model_without_a_tokenizer_takes_token_ids_only(tmp_path):
    with ie.Engine(save_tiny(tmp_path, "llama")) as engine:
        assert len(engine.submit([1, 2], ie.SamplingParams(max_tokens=3)).result().token_ids) == 3
        with pytest.raises(ie.RequestRefused, match="no tokenizer"):
            engine.submit("hello")


def test_long_rope_is_limited_to_the_length_at_which_it_is_exact(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, **factors}
    assert ie.load_model(save_tiny(tmp_path, "llama", rope_parameters=rope)).max_context_tokens == 64


def test_a_pool_larger_than_memory_names_the_setting(tiny_model):
    with pytest.raises(ie.EngineError, match="lower num_blocks"):
        ie.Engine(tiny_model, ie.EngineConfig(num_blocks=10**10))


def test_a_cached_model_is_loaded_without_the_network(default_model, monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("it tried to reach the hub")

    huggingface_hub.close_session()  # A connection kept open would not show.
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    assert ie.load_model(device="cpu").num_parameters == default_model.num_parameters
