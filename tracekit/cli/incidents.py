"""`tracekit incidents`."""

import shlex
from typing import Any

from tracekit.cli import options
from tracekit.cli.options import AsJson, Top, TracePath
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_command, show_json, show_table, warn
from tracekit.diagnosis.targets import Targets
from tracekit.present.clock import clock_range, iso_time
from tracekit.present.fleet import incident_rows
from tracekit.present.numbers import count
from tracekit.trace import search_incidents

_MOST_INSTANCE_FLAGS = 3


@with_selection
def incidents(
    trace: TracePath,
    selection: Selection,
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    top: Top = 20,
    as_json: AsJson = False,
) -> None:
    """List the bad stretches of a long trace, each with its time, place and cause."""
    targets = Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)
    found, period, num_instances, warnings, knows_the_hurt = search_incidents(selection.open(trace), targets)
    for problem in warnings:
        warn(f"warning: {problem}")
    if as_json:
        show_json(found)
        return
    searched = clock_range(**vars(period), with_date=True)
    if not found:
        say(
            f"No incident shows from {searched}." + " Give targets to judge by those too." * (not targets.given), "bold"
        )
        return
    say(f"{count(len(found), 'incident')} from {searched}, worst first.", "bold")
    show_table(*incident_rows(found[:top], "hurt" if knows_the_hurt else "requests"), left=(0, 1, 2))
    whose = "the requests that were hurt" if knows_the_hurt else "all requests that ended there and then"
    say(f"The worst {top:,} are shown. " * (len(found) > top) + f"The figures are of {whose}.", "dim")
    say()
    is_everywhere = len(found[0]["instances"]) == num_instances
    say(f"For {'who caused' if knows_the_hurt else 'more on'} the first, and what to change:")
    flags = diagnose_flags(found[0], is_everywhere, selection, targets)
    show_command(shlex.join(["tracekit", "diagnose", trace, *flags]))


def diagnose_flags(incident: dict[str, Any], is_everywhere: bool, selection: Selection, targets: Targets) -> list[str]:
    is_local = not is_everywhere and len(incident["instances"]) <= _MOST_INSTANCE_FLAGS
    places = incident["instance_names"] if is_local else selection.instance
    repeated = {"--instance": places, "--where": selection.where, "--run": selection.run}
    return [
        *(
            "--since",
            iso_time(min(incident["start_ns"], incident["first_arrival_ns"])),
            "--until",
            iso_time(incident["end_ns"] + 10**9),
        ),
        *(word for flag, values in repeated.items() for one in values or () for word in (flag, one)),
        *["--all-runs"] * selection.all_runs,
        *(["--cluster", selection.cluster] if selection.cluster else []),
        *(word for name, ms in targets.given.items() for word in (f"--slo-{name}-ms", f"{ms:g}")),
    ]
