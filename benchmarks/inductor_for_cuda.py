"""The program that torch.compile would write for an H100, obtained with no GPU. It leans on Inductor's internals."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor import config, decomposition, graph, virtualized
from torch._inductor.debug import DebugContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    gcnArchName="",
)


def pretend_driver(architecture: int) -> None:
    """Lets Triton compile for that architecture, for the rest of this process. It cannot launch anything."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )


def cuda_program(traced: torch.fx.GraphModule, inputs: list[Any]) -> str:
    """`traced` is a graph from Dynamo, and `inputs` are on the meta device. Inductor's pattern passes are left out."""
    pretend_driver(90)
    tensors = [item for item in inputs if isinstance(item, torch.Tensor)]

    def with_sizes_fixed(*given: torch.Tensor) -> Any:
        rest = iter(given)
        return traced(*(next(rest) if isinstance(item, torch.Tensor) else item for item in inputs))

    mode = FakeTensorMode(shape_env=ShapeEnv())
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        mock.patch("torch.cuda.get_device_properties", lambda *_: H100),
        mock.patch("torch._dynamo.device_interface.CudaInterface.get_device_properties", lambda *_: H100),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        config.patch(compile_threads=1),
    ):
        # In two passes, since Python's own indexing of a tensor needs a real CUDA device.
        operators = make_fx(with_sizes_fixed, decomposition.select_decomp_table())(*_like(tensors, "meta"))
        for node in operators.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device("cuda:0"))
        operators.recompile()
        with mode:
            fakes = _like(tensors, "cuda:0")
            operators = make_fx(operators)(*fakes)
        lowering = graph.GraphLowering(operators, fakes, shape_env=mode.shape_env, is_inference=True)
        context = virtualized.V
        with (
            context.set_fake_mode(mode),
            context.set_graph_handler(lowering),
            context.set_debug_handler(DebugContext()),
            context.set_extern_kernel_nodes([]),
        ):
            lowering.run(*fakes)
            return str(lowering.codegen()[0].value)


def _like(tensors: list[torch.Tensor], device: str) -> list[torch.Tensor]:
    return [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device) for t in tensors]
