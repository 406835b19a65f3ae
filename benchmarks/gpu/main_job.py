"""Stage 1: the right tokens, and then the demo's stall, diagnosis and rerun."""

import gzip
import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from benchmarks.gpu.report import Report
from benchmarks.gpu.rig import (
    DEVICE,
    IS_REHEARSAL,
    Twins,
    describe_fast_paths,
    describe_rig,
    load_and_list_fast_paths,
    load_twins,
    log_whole_errors,
)
from benchmarks.same_tokens import MECHANISMS, Prompts, engine_outputs, overlapping_prompts, stock_outputs, tight_pool
from instrumented_engine.model.loading import Model
from tracekit.cli.demo import tell_story

# A wrong computation picks a token about four deviations below the best.
_MOST_SHORTFALL = 1.0


def main(path: Path) -> bool:
    report = Report(path, "Stage 1: right tokens, and the main job")
    report.add(describe_rig())
    log_whole_errors()
    with report.part("The same tokens as `generate`, in fp32 with at most two layers"):
        _compare_exactly(report, load_twins(torch.float32, num_hidden_layers=2))
    twins = load_and_list_fast_paths(report)
    if twins is None:
        return False
    with report.part("Tokens that the stock model would choose, in bf16 with every layer"):
        _compare_within_rounding(report, twins)
    with report.part("The main job"):
        _run_demo(report, twins.ours)
    return not report.has_failed


def _generate(report: Report, model: Model) -> tuple[Prompts, Prompts]:
    """On a GPU, the prompts are long enough for their keys to be split."""
    prompts = overlapping_prompts(model.vocab_size, scale=1 if IS_REHEARSAL else 64)
    settings = {"token_budget": 7 if IS_REHEARSAL else 100, "num_blocks": tight_pool(prompts)}
    outputs, met, steps = engine_outputs(model, prompts, **settings)
    replayed = sum(bool(step.times.replayed) for step in steps)
    report.add(f"{len(steps)} steps, {replayed} of them replayed, with {', '.join(sorted(met))}.")
    assert met == MECHANISMS, f"the load met no {', '.join(MECHANISMS - met)}"
    return prompts, outputs


def _compare_exactly(report: Report, twins: Twins) -> None:
    paths, is_whole = describe_fast_paths(twins.ours)
    report.add(paths)
    prompts, outputs = _generate(report, twins.ours)
    expected = stock_outputs(twins.stock, prompts)
    assert outputs == expected, f"ours are {outputs}, and those of generate {expected}"
    report.add(f"All {sum(map(len, outputs))} tokens are equal.")
    assert is_whole, "that was not the whole of the tuned path"


@torch.inference_mode()
def _compare_within_rounding(report: Report, twins: Twins) -> None:
    """In bf16, two right programs part ways at a near tie. So each token is judged after the engine's own before it."""
    shortfalls = []
    for prompt, output in zip(*_generate(report, twins.ours), strict=True):
        ids = torch.tensor(prompt + output, device=DEVICE)
        logits = twins.stock(ids[None, :-1], logits_to_keep=len(output)).logits[0].float()
        chosen = logits.gather(1, ids[len(prompt) :, None])[:, 0]
        shortfalls += ((logits.amax(1) - chosen) / logits.std(1)).tolist()
    report.add(
        f"{shortfalls.count(0)} of {len(shortfalls)} are the stock model's first choice. The worst falls short of it "
        f"by {max(shortfalls):.3f} standard deviations of the logits."
    )
    assert all(shortfall <= _MOST_SHORTFALL for shortfall in shortfalls), "that is more than rounding explains"


def _run_demo(report: Report, model: Model) -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as story:
        try:
            diagnosis = tell_story(model, Path(folder), report_path=None)
        finally:
            report.add(f"```text\n{story.getvalue().strip()}\n```")
            for name in ("unchunked.jsonl", "chunked.jsonl"):
                if (trace := Path(folder) / name).exists():
                    (report.folder / f"{name}.gz").write_bytes(gzip.compress(trace.read_bytes()))
                    report.add(f"Wrote `{name}.gz`.")
    causes = [finding.cause for finding in diagnosis.findings]
    assert causes[:1] == ["prefill_interference"], f"the findings were {causes}"


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
