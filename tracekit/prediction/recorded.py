"""Runs that really happened, as the points of a sweep."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracekit.errors import TracekitError
from tracekit.prediction.settings import ENGINE_SETTINGS
from tracekit.prediction.sweep import Point
from tracekit.store.database import Connection, row


def point_of(db: Connection, metrics: dict[str, Any], attainment: dict[str, Any] | None) -> Point:
    columns = ", ".join(f"arg_max({name}, role = 'prefill') AS {name}" for name in ENGINE_SETTINGS)
    found: dict[str, Any] = row(
        db,
        f"""
        SELECT
            bool_or(role = 'decode') AS disaggregate, {columns}, count(*) AS devices,
            (SELECT (count(*) - 1) * 1e9 / (SELECT arrivals_ns FROM _period) FROM requests) AS requests_per_s
        FROM instances
        """,
    )
    devices, rate = found.pop("devices"), found.pop("requests_per_s")
    return Point(
        settings={**found, "requests_per_s": rate and float(f"{rate:.3g}")},
        metrics=metrics,
        devices=devices,
        requests_per_s=rate,
        attainment=attainment["attainment"] if attainment else None,
    )


def by_their_differences(points: Sequence[Point]) -> list[Point]:
    """Each with only the settings that vary."""
    if not points:
        raise TracekitError("this needs at least one trace")
    varied = [name for name in points[0].settings if len({point.settings[name] for point in points}) > 1]
    return [replace(point, settings={name: point.settings[name] for name in varied}) for point in points]
