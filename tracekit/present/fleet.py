"""Instances and incidents as the headers and rows of a table."""

from collections.abc import Callable
from typing import Any

from tracekit.diagnosis.facts import Fact, first_few
from tracekit.present.clock import clock_range
from tracekit.present.numbers import duration, percent
from tracekit.present.sentences import word

Row = dict[str, Any]
Table = tuple[list[str], list[list[str]]]

MOST_INSTANCES_SHOWN = 12
PACE_EXPLAINED = "Pace is an instance's time over its peers' time for the same work."


def instance_rows(instances: list[Row], cause_in_words: Callable[[str], str] = str) -> Table:
    def pace(one: Row) -> str | None:
        return one["pace"] and f"{'over ' if one['pace_is_lower_bound'] else '~'}{one['pace']:.2f}"

    return _table(
        instances,
        {
            "instance": lambda one: one["name"],
            "version": lambda one: one["version"],
            "requests": lambda one: None if one["requests"] is None else f"{one['requests']:,}",
            "not ok": lambda one: f"{one['not_ok']:,}" if one["not_ok"] else None,
            "TTFT p50": lambda one: _latency(one["ttft_ms"], "p50"),
            "TTFT p99": lambda one: _latency(one["ttft_ms"], "p99"),
            "TPOT p50": lambda one: _latency(one["tpot_ms"], "p50"),
            "cache hits": lambda one: percent(one["cache_hit_share"]) if one["cache_hit_share"] else None,
            "pace": pace,
            "missed": lambda one: None if one["missed"] is None else f"{one['missed']:,}",
            "lost": lambda one: f"~{duration(one['cost_ns'])} ({cause_in_words(one['cause'])})" if one["cause"] else "",
        },
    )


def incident_rows(incidents: list[Row], counted: str = "hurt") -> Table:
    return _table(
        incidents,
        {
            "when": lambda one: clock_range(one["start_ns"], one["end_ns"]),
            "cause": lambda one: one["cause"],
            "where": lambda one: word(Fact("{names}", names=first_few(one["instance_names"], 1))),
            counted: lambda one: None if one["requests"] is None else f"{one['requests']:,}",
            "missed": lambda one: f"{one['missed']:,}" if one["missed"] else None,
            "no answer": lambda one: f"{one['unanswered']:,}" if one["unanswered"] else None,
            "time lost": lambda one: f"~{duration(one['cost_ns'])}" if one["cost_ns"] else None,
            "TTFT p50": lambda one: _latency(one["ttft_ms"], "p50"),
            "TPOT p50": lambda one: _latency(one["tpot_ms"], "p50"),
        },
    )


def _table(items: list[Row], columns: dict[str, Callable[[Row], str | None]]) -> Table:
    """Less the columns that no row has."""
    cells = {header: [cell(item) for item in items] for header, cell in columns.items()}
    kept = {header: own for header, own in cells.items() if any(cell is not None for cell in own)}
    return list(kept), [["-" if cell is None else cell for cell in line] for line in zip(*kept.values(), strict=True)]


def _latency(percentiles_ms: Row | None, name: str) -> str | None:
    return duration(percentiles_ms[name] * 1e6) if percentiles_ms else None
