"""Says in one line, and within seconds, why the stages could not run here."""

import os
import sys
from importlib.util import find_spec

from benchmarks.gpu import wheels


def obstacle() -> str | None:
    if absent := [name for name in ("torch", "triton", "transformers") if not find_spec(name)]:
        return f"{sys.executable} has no {', '.join(absent)}: set GPU_PYTHON to a Python that does"
    if absent := wheels.missing():
        return (
            f"{sys.executable} has no {', '.join(absent)}. For Python {'.'.join(map(str, wheels.PYTHON))}, run "
            f"`make gpu-wheels` where there is a network and bring {wheels.FOLDER.name} along; or run `make install`"
        )
    import torch

    if os.environ["TRITON_INTERPRET"] == "0" and not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no CUDA device. Without one, there is `make rehearse-gpu`"
    return None


if __name__ == "__main__":
    sys.exit((reason := obstacle()) and f"error: {reason}")
