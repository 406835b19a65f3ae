"""How long a replay of 10,000 requests takes, against the run that it stands for."""

import math
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import instrumented_engine as ie
import tracekit
from benchmarks.reporting import describe_machine, markdown_table
from tracekit.experiments.calibration import calibrate
from tracekit.experiments.replay import replay
from tracekit.experiments.scenarios import chat
from tracekit.experiments.traffic import Traffic
from tracekit.trace import predictor

_REQUESTS = 10_000


def main() -> None:
    model = ie.load_model()
    scenario = chat(Traffic(calibrate(model), seed=0))
    with TemporaryDirectory() as folder:
        short, long, again = (Path(folder) / f"{name}.jsonl" for name in ("short", "long", "again"))
        replay(model, ie.EngineConfig(**scenario.settings), scenario.workload, ie.TraceConfig(short))
        # The real run is too long to wait for, so a short one is repeated on the virtual clock.
        tracekit.open(short).whatif(repeat=math.ceil(_REQUESTS / len(scenario.workload))).save(long)
        moments_s = [time.perf_counter()]
        trace = tracekit.open(long)
        moments_s.append(time.perf_counter())
        source = predictor(trace)
        moments_s.append(time.perf_counter())
        prediction = source.predict({"max_seqs": 8})
        moments_s.append(time.perf_counter())
        prediction.save(again)
        moments_s.append(time.perf_counter())
    run_s = source.incident.period_ns / 1e9
    open_s, fit_s, replay_s, save_s = (moments_s[index + 1] - moments_s[index] for index in range(4))
    timings_s = {
        "One replay, with its metrics": replay_s,
        "`tracekit whatif`: open, fit, and both replays": open_s + fit_s + replay_s,
        "A replay that also writes its trace": save_s,
    }
    print(f"{describe_machine()}; {prediction.metrics['requests']:,} requests, arriving over {run_s:,.0f} s\n")
    body = ((what, f"{seconds:.1f}", f"{run_s / seconds:,.0f}") for what, seconds in timings_s.items())
    print(markdown_table(["", "seconds", "times less than the run"], body))


if __name__ == "__main__":
    main()
