import json

import pytest

import instrumented_engine as ie
from tests.support.tiny_models import ARCHITECTURES, save_tiny

GROUPED = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "hidden_size": 1024,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
KIB = 1024


@pytest.fixture
def kv(tmp_path, cli):
    def run(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cli("kv", "--model", tmp_path, *flags, "--json")

    return run


def test_grouped_heads_and_dtype(kv):
    report = kv(GROUPED, "--memory-gib", 7, "--context", 1000).json
    assert report["bytes_per_token"] == 112 * KIB
    assert report["bytes_per_sequence"] == 1008 * 112 * KIB  # Whole blocks of 16.
    assert (report["sequences"], report["num_blocks"]) == (65, 4096)
    assert kv(GROUPED, "--dtype", "fp8").json["bytes_per_token"] == 56 * KIB


@pytest.mark.parametrize(
    ("extra", "sliding_layers"),
    [
        ({}, 28),
        ({"use_sliding_window": False}, 0),
        ({"use_sliding_window": True, "max_window_layers": 20}, 8),
        ({"model_type": "gemma2"}, 14),
        ({"sliding_window_pattern": 4}, 21),
        ({"layer_types": ["sliding_attention"] * 3 + ["full_attention"] * 25}, 3),
    ],
)
def test_sliding_windows(kv, extra, sliding_layers):
    report = kv({"text_config": GROUPED | {"sliding_window": 512} | extra}).json
    assert report["bytes_per_sequence"] == (sliding_layers * 512 + (28 - sliding_layers) * 4096) * 4 * KIB
    assert report["bytes_per_sequence_without_windows"] == 28 * 4096 * 4 * KIB


def test_latent_attention(kv):
    assert kv(GROUPED | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}).json["bytes_per_token"] == 28 * 576 * 2


def test_a_config_that_leaves_a_size_out_is_not_guessed_at(kv):
    result = kv({"max_position_embeddings": 10, "num_attention_heads": 2, "head_dim": 4})
    assert result.code == 2
    assert "num_hidden_layers" in result.err


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_agrees_with_what_the_engine_allocates(tmp_path, cli, architecture):
    dtype = json.loads((save_tiny(tmp_path, architecture) / "config.json").read_text())["dtype"]
    model = ie.load_model(tmp_path, device="cpu", dtype=dtype)
    assert cli("kv", "--model", tmp_path, "--json").json["bytes_per_token"] == model.kv_bytes_per_token
