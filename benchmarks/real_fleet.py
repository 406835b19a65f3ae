"""Plants each fault in real replicas of the engine, and checks what the diagnosis says. Run nothing else meanwhile."""

import gzip
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from benchmarks.reporting import OUT, describe_machine, markdown_table
from tracekit.cli.engine_setup import showing_progress
from tracekit.experiments.fleet.faults import FAULTS, REPLICAS, Fault
from tracekit.experiments.fleet.recording import record_fleet

_SAMPLE = Path(__file__).parent.parent / "sample_traces" / "fleet"


def main(
    faults: Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join(FAULTS)}.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many loads to try each on.")] = 1,
    out: Annotated[Path, typer.Option(help="Where the recordings go.")] = OUT / "fleet",
    record: Annotated[bool, typer.Option(help="Or else judge the recordings that are there.")] = True,
    sample: Annotated[
        str | None, typer.Option(help="Keep this fault's replicas' spans as sample_traces/fleet/.")
    ] = None,
) -> None:
    names = faults or ([sample] if sample else list(FAULTS))
    if set(names) - FAULTS.keys() or sample not in (None, *names):
        raise typer.BadParameter(f"the faults are {', '.join(FAULTS)}, and --sample must be one that is run")
    body = []
    for fault in (FAULTS[name] for name in names):
        for seed in range(seeds):
            folder = out / f"{fault.name}-{seed}"
            if record:
                record_fleet(fault, folder, showing_progress, seed)
            with tracekit.open(folder) as trace:
                body.append((f"`{fault.name}`", seed, *judged(fault, trace.diagnose().to_dict()["findings"])))
    print(markdown_table(["fault", "seed", "findings", "instances", "culprit groups"], body))
    print(f"\n{describe_machine()}")
    if sample:
        _SAMPLE.mkdir(exist_ok=True)
        for path in (out / f"{sample}-0").glob("replica-*.jsonl.gz"):
            # As one gzip member, it is under half the size.
            (_SAMPLE / path.name).write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), mtime=0))
        print(f"{_SAMPLE} holds {sum(path.stat().st_size for path in _SAMPLE.iterdir()) / 1000:,.0f} KB")
    if any(str(cell).startswith("WRONG") for cells in body for cell in cells):
        raise typer.Exit(1)


def judged(fault: Fault, findings: list[dict[str, Any]]) -> tuple[str, str, str]:
    """The first finding's cause, instances and culprits. A fault of the router's or a tenant's is on every replica."""
    causes = [finding["cause"] for finding in findings]
    cause = _verdict(causes[:1] == ([fault.cause] if fault.cause else []), causes)
    if not (findings and fault.cause):
        return cause, "", ""
    instances = findings[0]["instances"]
    groups = [f"{group['attribute']}={group['value']}" for group in findings[0]["culprit_groups"]]
    # Naming the slow replica's pod is true, and naming any tenant is not.
    allowed = {f"k8s.pod.name={fault.slow_replica}"} if fault.slow_replica else set()
    are_groups_right = groups[:1] == [f"user.id={fault.noisy_tenant}"] if fault.noisy_tenant else set(groups) <= allowed
    return (
        cause,
        _verdict(set(instances) == ({fault.slow_replica} if fault.slow_replica else set(REPLICAS)), instances),
        _verdict(are_groups_right, groups),
    )


def _verdict(is_right: bool, said: list[str]) -> str:
    return f"{'right' if is_right else 'WRONG'}: {', '.join(said) or 'none'}"


if __name__ == "__main__":
    typer.run(main)
