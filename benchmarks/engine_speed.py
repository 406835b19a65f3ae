"""The engine beside transformers' `generate`, and beside vLLM if `VLLM_PYTHON` names an environment that has it."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import typer

from benchmarks import contenders
from benchmarks.earlier import checked_out
from benchmarks.models import model_or_its_shape
from benchmarks.reporting import OUT, describe_machine, markdown_table
from instrumented_engine.config import DEFAULT_MODEL
from instrumented_engine.model.device import pick_device, pick_dtype

_LOADS = ((32, 256), (1, 512))
_VOCAB_SIZE = 20_000


class Contender:
    """With `pauses`, it is stopped between its turns, since an idle engine may spin."""

    def __init__(
        self,
        name: str,
        python: str,
        model: str,
        dtype: str,
        settings: Mapping[str, object] | None = None,
        *,
        pauses: bool = True,
        code: Path | None = None,
    ) -> None:
        """It imports from `code` first, and otherwise only what its own Python has."""
        self.name, self._pauses = name, pauses
        self._log = OUT / f"{name.replace(' ', '-')}.log"
        OUT.mkdir(exist_ok=True)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-P", contenders.__file__, name, model, dtype, json.dumps(settings or {})],
                env=os.environ | {"PYTHONPATH": str(code or "")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=pauses,
            )

    def seconds(self, prompts: list[list[int]]) -> float:
        assert self._process.stdin and self._process.stdout
        self._signal(signal.SIGCONT)
        print(json.dumps(prompts), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(contenders.ANSWER_MARK):
                self._signal(signal.SIGSTOP)
                return float(line.removeprefix(contenders.ANSWER_MARK))
        raise RuntimeError(f"{self.name} failed; see {self._log}")

    def close(self) -> None:
        if self._process.poll() is None:
            self._signal(signal.SIGCONT)
            self._process.communicate()

    def _signal(self, number: int) -> None:
        if self._pauses:
            os.killpg(self._process.pid, number)


def random_prompts(num_prompts: int, prompt_tokens: int, vocab_size: int, seed: int) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(100, vocab_size), k=prompt_tokens) for _ in range(num_prompts)]


def main(model: str = DEFAULT_MODEL, dtype: str = "auto", rounds: int = 3, against: str | None = None) -> None:
    """With `against`, a commit, the only other contender is that commit's engine."""
    OUT.mkdir(exist_ok=True)
    model = model_or_its_shape(model)
    dtype = str(pick_dtype(dtype, pick_device("auto"))).removeprefix("torch.")
    code = {f"tracekit at {against}": checked_out(against)} if against else {}
    pythons = dict.fromkeys(
        (*code, "tracekit") if against else ("generate", "tracekit", "tracekit compiled"), sys.executable
    )
    if vllm_python := not against and os.environ.get("VLLM_PYTHON"):
        pythons |= dict.fromkeys(("vLLM eager", "vLLM compiled"), vllm_python)
    baseline = next(iter(pythons))
    rates: dict[tuple[str, tuple[int, int]], list[float]] = {(name, load): [] for name in pythons for load in _LOADS}
    with ExitStack() as stack:
        field = []
        for name, python in pythons.items():
            field.append(stack.enter_context(closing(Contender(name, python, model, dtype, code=code.get(name)))))
            field[-1].seconds(random_prompts(4, 64, _VOCAB_SIZE, seed=-1))
        for turn in range(rounds):
            for load in _LOADS:
                # New prompts each time, so that no prefix cache helps; and no contender is always first.
                for contender in field[turn % len(field) :] + field[: turn % len(field)]:
                    seconds = contender.seconds(random_prompts(*load, _VOCAB_SIZE, seed=1000 * turn + load[0] + 1))
                    rates[contender.name, load].append(load[0] * contenders.OUTPUT_TOKENS / seconds)

    def cells(name: str, load: tuple[int, int]) -> tuple[str, str]:
        ratios = [own / base for own, base in zip(rates[name, load], rates[baseline, load], strict=True)]
        spread = "" if name == baseline else f" ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"{statistics.median(rates[name, load]):.1f}", f"{statistics.median(ratios):.2f}{spread}"

    headers = [text for count, tokens in _LOADS for text in (f"{count} of {tokens}: tokens/s", "times the first row")]
    body = ([name, *(cell for load in _LOADS for cell in cells(name, load))] for name in pythons)
    print(f"{model} in {dtype} on {describe_machine()}; medians of {rounds} rounds\n")
    print(markdown_table(["", *headers], body))
    if not vllm_python and not against:
        print("\nvLLM was not run: VLLM_PYTHON is not set.")


if __name__ == "__main__":
    typer.run(main)
