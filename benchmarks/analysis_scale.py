"""How the analysis grows with batch size and with requests, for every source, beside an earlier commit."""

import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import typer

from benchmarks.earlier import checked_out
from benchmarks.processes import TRACEKIT, Cost, cost_of
from benchmarks.reporting import OUT, markdown_table
from benchmarks.steady_loads import OTHER_SOURCES, num_requests_in, write_load

_MINUTES = 10
_FEW_REQUESTS = 20_000
_FEW_CLIENTS = 2_000  # Each of their spans lists every token.


def main(against: str = "902cd61", rounds: int = 3) -> None:
    """The earlier commit runs once a row, since it takes minutes. Stores are kept for next time."""
    requests = num_requests_in(_MINUTES, 256)
    sizes = {"tracekit": requests // 10} | dict.fromkeys(OTHER_SOURCES, _FEW_REQUESTS) | {"client": _FEW_CLIENTS}
    pairs = {source: (_store(source, few), _store(source, 10 * few)) for source, few in sizes.items()}
    wide, narrow = pairs["tracekit"][1], _store("tracekit", num_requests_in(_MINUTES, 16), seqs=16)
    earlier = checked_out(against)

    def today(*command: str | Path) -> Cost:
        costs = [cost_of(TRACEKIT, *command, "--json") for _ in range(rounds)]
        return costs[0]._replace(cpu_s=median(c.cpu_s for c in costs), peak_mb=max(c.peak_mb for c in costs))

    growth = {source: [today("diagnose", store) for store in stores] for source, stores in pairs.items()}
    culprit = json.loads(growth["tracekit"][1].output)["findings"][0]["culprits"][0]
    story = ("requests", wide, "--id", culprit)
    vllm, untested = pairs["vllm"][0], "--no-test-advice"
    # The release replayed no advice on traces this long, so the rows without it compare like with like.
    rows = {
        "`diagnose`, 256 sequences a step": ("diagnose", wide, untested),
        "`diagnose`, 16 sequences a step": ("diagnose", narrow, untested),
        "`requests --id`, 256 sequences a step": story,
        f"`diagnose`, {_FEW_REQUESTS:,} of vLLM's own spans": ("diagnose", vllm, untested),
    }
    body = [
        _side_by_side(name, today(*command), cost_of(TRACEKIT, *command, "--json", code=earlier))
        for name, command in rows.items()
    ]
    print(markdown_table(["", "CPU s", f"{against}: CPU s", "times faster", "peak MB", f"{against}: peak MB"], body))
    body = [
        [
            source,
            f"{sizes[source]:,}",
            f"{few.cpu_s:.1f}",
            f"{many.cpu_s:.1f}",
            f"{many.cpu_s / few.cpu_s:.1f}",
            f"{many.peak_mb:.0f}",
        ]
        for source, (few, many) in growth.items()
    ]
    print("\n" + markdown_table(["Source", "Requests", "CPU s", "Ten times as many: CPU s", "Ratio", "Peak MB"], body))


def _side_by_side(name: str, now: Cost, before: Cost) -> list[str]:
    times = (f"{figure:.1f}" for figure in (now.cpu_s, before.cpu_s, before.cpu_s / now.cpu_s))
    return [name, *times, f"{now.peak_mb:.0f}", f"{before.peak_mb:.0f}"]


def _store(source: str, num_requests: int, seqs: int = 256) -> Path:
    store = OUT / f"steady-{source}-{num_requests}-{seqs}.duckdb"
    if not store.exists():
        spans, draft = OUT / "steady.jsonl", OUT / "steady.duckdb"
        OUT.mkdir(exist_ok=True)
        spans.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)
        with ProcessPoolExecutor(1) as pool:  # Gives the simulation's memory back.
            pool.submit(write_load, spans, source, num_requests, seqs).result()
        cost_of(TRACEKIT, "ingest", spans, "--db", draft)
        spans.unlink()
        draft.rename(store)
    return store


if __name__ == "__main__":
    typer.run(main)
