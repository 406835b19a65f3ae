"""`tracekit demo --fleet`: real replicas behind a router, one planted fault, and the diagnosis that finds it."""

import shlex
import signal
from importlib.util import find_spec
from pathlib import Path

import typer

import tracekit
from instrumented_engine.errors import explaining_missing_extra
from tracekit.cli.diagnosis_report import show_diagnosis
from tracekit.cli.engine_setup import showing_progress
from tracekit.cli.run import INTERRUPTED
from tracekit.cli.terminal import heading, say, show_command, show_json, warn
from tracekit.experiments.fleet.faults import FAULTS, REPLICAS


def tell_fleet_story(fault_name: str, out: Path, *, as_json: bool) -> None:
    from tracekit.experiments.fleet.recording import record_fleet  # Slow to import.

    if fault_name not in FAULTS:
        raise tracekit.TracekitError(f"there is no fault {fault_name!r}; there are {', '.join(FAULTS)}")
    with explaining_missing_extra():
        if not find_spec("torch"):  # Only the replicas would import it.
            raise ModuleNotFoundError(name="torch")
    fault, folder = FAULTS[fault_name], out / f"fleet-{fault_name}"
    narrate = warn if as_json else heading

    narrate(f"1. {len(REPLICAS)} replicas of a tiny model serve several tenants' conversations, behind a router")
    (warn if as_json else say)(f"Planted: {fault.description}. This takes a minute or two.")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        record_fleet(fault, folder, showing_progress)
    except KeyboardInterrupt:
        warn(f"Interrupted. The spans so far are in {folder}.")
        raise typer.Exit(INTERRUPTED) from None

    narrate("2. The diagnosis, from the spans alone")
    with tracekit.open(folder) as trace:
        diagnosis = trace.diagnose()
    if as_json:
        show_json({"fault": fault.name, "trace": str(folder), "diagnosis": diagnosis.to_dict()})
        return
    show_diagnosis(diagnosis)
    heading("What to open next")
    place = shlex.quote(str(folder))
    for command in (f"incidents {place}", f"requests {place} --by user.id", f"lab {place}"):
        show_command(f"tracekit {command}")
    for other in (name for name in FAULTS if name != fault.name):
        show_command(f"tracekit demo --fleet --fault {other}")
