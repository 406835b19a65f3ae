"""The flags with which `run` and `load` choose their requests."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from tracekit.cli.engine_options import option
from tracekit.errors import TracekitError
from tracekit.experiments.calibration import Calibration
from tracekit.experiments.scenarios import SCENARIOS, Scenario
from tracekit.experiments.tenants import with_burst, with_tenants, with_turns
from tracekit.experiments.traffic import Traffic
from tracekit.formats.workloads.files import read_workload
from tracekit.formats.workloads.jsonl_layout import write_workload
from tracekit.formats.workloads.request import Workload, reshape

ScenarioName = Annotated[str | None, option("Load", "A name from: tracekit scenarios.")]
WorkloadFile = Annotated[Path | None, option("Load", "Azure CSV, Mooncake JSONL, or JSONL of prompts.")]
Seed = Annotated[int, option("Load", "Varies a scenario's lengths and arrivals.")]
First = Annotated[int | None, option("Load", "Take only the first N requests.")]
TimeScale = Annotated[float, option("Load", "Multiply arrival times; 2 halves the rate.")]
LengthScale = Annotated[float, option("Load", "Multiply prompt and output lengths.")]
OutputScale = Annotated[float | None, option("Load", "Multiply output lengths by this instead.")]
Turns = Annotated[int, option("Load", "Make each request a conversation of N turns.", min=1, max=1000)]
TurnGap = Annotated[float, option("Load", "The time between a conversation's turns.", min=0, max=1e6)]
Tenants = Annotated[int | None, option("Load", "Share the requests among N users.", min=1, max=10**9)]
NoisyTenant = Annotated[int | None, option("Load", "One more user sends N at once, halfway.", min=1, max=10**6)]
SaveWorkload = Annotated[Path | None, option("Load", "Write the resulting workload, to replay it.")]


class WorkloadChoice:
    """Made from a command's arguments by name. It finds whatever is wrong with them before anything slow starts."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = dict(arguments)
        self.scenario, file = arguments["scenario"], arguments["workload"]
        if (self.scenario is None) == (file is None):
            raise TracekitError("give either --scenario or --workload; for the scenarios, run: tracekit scenarios")
        if self.scenario is not None and self.scenario not in SCENARIOS:
            raise TracekitError(f"there is no scenario {self.scenario!r}; there are {', '.join(SCENARIOS)}")
        paths = [path.resolve() for path in (file, arguments["out"], arguments["save_workload"]) if path]
        if len(set(paths)) < len(paths):
            raise TracekitError("--workload, --out and --save-workload must be different files")
        if math.isnan(arguments["turn_gap_s"]):
            raise TracekitError("--turn-gap-s must be 0 or more, not nan")
        self._from_file = self._reshape(read_workload(file) if file else [])

    def plan(self, calibrate: Callable[[], Calibration]) -> Scenario:
        plan = Scenario(self._from_file, {})
        if self.scenario:
            plan = SCENARIOS[self.scenario](Traffic(calibrate(), self._arguments["seed"]))
            plan = replace(plan, workload=self._reshape(plan.workload))
        if path := self._arguments["save_workload"]:
            write_workload(plan.workload, path)
        return plan

    def _reshape(self, workload: Workload) -> Workload:
        given = self._arguments
        workload = reshape(
            workload,
            first=given["first"],
            time_scale=given["time_scale"],
            input_scale=given["length_scale"],
            output_scale=given["length_scale"] if given["output_scale"] is None else given["output_scale"],
        )
        workload = with_turns(workload, given["turns"], round(given["turn_gap_s"] * 1e9))
        if given["tenants"]:
            workload = with_tenants(workload, given["tenants"])
        if given["noisy_tenant"] and workload:
            workload = with_burst(workload, given["noisy_tenant"])
        return workload
