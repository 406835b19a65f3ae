"""Records sample_traces/pools/: DistServe's comparison. Run with OMP_NUM_THREADS=1, so that a device is a core."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import instrumented_engine as ie
import tracekit
from benchmarks.reporting import describe_machine
from benchmarks.whatif_cases import mixed_load
from tracekit.experiments.calibration import calibrate
from tracekit.experiments.replay import replay
from tracekit.experiments.rerun import rerun
from tracekit.experiments.traffic import Traffic
from tracekit.trace import predictor

_FOLDER = Path(__file__).parent.parent / "sample_traces" / "pools"
_RATES_PER_DEVICE = (0.6, 0.9, 1.2, 1.6)


def main() -> None:
    _FOLDER.mkdir(exist_ok=True)
    model = ie.load_model()
    traffic = Traffic(calibrate(model), seed=7)
    targets: dict[str, Any] = {"slo_ttft_ms": traffic.ms(40), "slo_tpot_ms": traffic.ms(2)}
    with TemporaryDirectory() as scratch:
        path = Path(scratch) / "first.jsonl"
        replay(model, ie.EngineConfig(num_blocks=512), mixed_load(traffic), ie.TraceConfig(path))
        first = tracekit.open(path)
    # Chunking gets its best budget, by prediction.
    budgets = first.sweep(token_budget=[traffic.budget(steps) for steps in (1, 1.5, 2.5, 4, 8, 20)], **targets).goodput
    best = max(budgets, key=lambda found: found["requests_per_s_per_device"])["settings"]
    for name, devices, settings in (("colocated", 1, best), ("separate", 2, {"disaggregate": True})):
        for rate in _RATES_PER_DEVICE:
            load = {"rate": rate * devices, "repeat": 2 * devices}
            rerun(model, predictor(first).incident, settings | load, _FOLDER / f"{name}-{rate}.jsonl.gz")
    (_FOLDER / "targets.json").write_text(json.dumps(targets) + "\n")
    print(describe_machine())


if __name__ == "__main__":
    main()
