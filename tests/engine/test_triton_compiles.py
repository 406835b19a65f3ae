import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tracekit
from tests.support.thorough import only_some

pytest.importorskip("triton")

# What the smallest GPUs of sm_80 and later give one program.
SHARED_MEMORY_BYTES = 99 * 1024
ARCHITECTURES = [90, 80]


@pytest.fixture(scope="module")
def without_a_gpu(tmp_path_factory, request):
    architectures = ARCHITECTURES if request.config.getoption("thorough") else ARCHITECTURES[:1]
    trace = tmp_path_factory.mktemp("absent-gpu") / "trace.jsonl"
    command = [sys.executable, "-m", "tests.support.absent_gpu", trace, *map(str, architectures)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout) | {"trace": trace}


@pytest.mark.parametrize("architecture", only_some(ARCHITECTURES))
def test_every_variant_compiles_and_fits_in_registers_and_shared_memory(without_a_gpu, architecture):
    kernels = without_a_gpu[str(architecture)]
    assert {kernel["architecture"] for kernel in kernels} == {architecture}
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY_BYTES
    attending = [kernel for kernel in kernels if kernel["name"] == "attend_piece"]
    assert [kernel["tensor_cores"] for kernel in attending] == [True] * 8 + [False] * 2, "all but fp32 should use them"
    assert len(kernels) - len(attending) == 2 * 6, "a new batch size must not need a new kernel"


def test_the_warm_up_compiles_all_that_serving_needs_and_a_later_compilation_is_a_pause(without_a_gpu):
    pauses = tracekit.open(without_a_gpu["trace"]).sql("FROM pauses WHERE reason = 'compile'")
    assert len(pauses) == 2
    assert pauses.start_ns.min() > without_a_gpu["forgot_ns"]
