"""Results as Markdown, ready for the docs."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

OUT = Path(__file__).parent / "out"


def markdown_table(headers: Sequence[str], body: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *body]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def describe_device() -> str:
    import torch  # Not at the top, or it would count toward the time of whatever imports this.

    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def describe_machine() -> str:
    return f"{describe_device()}, torch {version('torch')}, transformers {version('transformers')}"
