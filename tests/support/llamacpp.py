"""A real llama-server on loopback, with a small model of random weights."""

import os
import subprocess
from contextlib import contextmanager, suppress
from itertools import product
from string import ascii_lowercase
from types import SimpleNamespace

import numpy as np
import requests

from tests.support.servers import free_port
from tests.support.waiting import wait_until

WIDTH, HEADS, LAYERS, INNER = 384, 6, 4, 1024


def write_model(path):
    """It only ever writes whole words, so that each token is a chunk of its own."""
    import gguf

    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = ["▁" + "".join(letters) for letters in product(ascii_lowercase, repeat=2)]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + words)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)])
    square, vocabulary = (WIDTH, WIDTH), (len(special + words), WIDTH)
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
    layer |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    shapes = {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    for name, shape in (shapes | {"token_embd": vocabulary, "output": vocabulary}).items():
        weights = generator.normal(0, 0.02, shape).astype(np.float32)
        if name == "output":
            weights[: len(special)] = 0
        writer.add_tensor(f"{name}.weight", weights)
    for name in ("output", *(f"blk.{number}.{part}" for number in range(LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@contextmanager
def serving_llamacpp(folder, model, slots):
    """`LLAMA_SERVER` names the program. Yields its `url`, and its `log`, which is whole once this has ended."""
    port, log = free_port(), folder / "server.log"
    flags = ("--model", model, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--metrics")
    flags += ("--parallel", slots, "--ctx-size", 1024 * slots)
    with log.open("w") as file:
        process = subprocess.Popen([os.environ["LLAMA_SERVER"], *map(str, flags)], stdout=file, stderr=file)
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health").ok

    try:
        wait_until(is_ready)
        yield SimpleNamespace(url=url, log=log)
    finally:
        process.terminate()
        process.wait(60)
