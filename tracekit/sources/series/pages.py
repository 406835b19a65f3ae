"""One server's /metrics pages as series: what each counter gained between them, and what each gauge read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tracekit.errors import TracekitError
from tracekit.formats.metric_pages import Metric
from tracekit.model.series import SETTINGS, Buckets, Count, Gauge, Mask, Series
from tracekit.model.step_cost import Floats
from tracekit.sources.series import PROCESS_START, SERIES_SOURCES
from tracekit.sources.series.source import Labels, Pick, SeriesSource
from tracekit.sources.series.targets import Page

_COUNTER_ENDINGS = ("_total", "_count", "_sum", "_bucket")
_ROUNDING = 1e-6
_MOST_RESTARTS_TOLD, _TOO_MANY_RESTARTS_SHARE = 3, 0.2


class _Row(NamedTuple):
    labels: Labels
    values: Floats
    """For each interval: a counter's gain, or a gauge's last reading."""


Rows = dict[str, list[_Row]]


def series_of(target: str, pages: list[Page], problems: list[str]) -> Iterator[Series]:
    """A lone page gives the totals since the server started."""
    names = {metric.name for page in pages for metric in page.values}
    source = next((one for one in SERIES_SOURCES if any(name.startswith(one.prefix) for name in names)), None)
    if source is None:
        return
    rows = _rows(source, target, pages, problems)
    end_ns = np.array([page.at_ns for page in pages], np.int64) if all(page.at_ns for page in pages) else None
    length_s = np.full(max(len(pages) - 1, 1), np.nan)
    if end_ns is not None and len(pages) > 1:
        length_s, end_ns = np.diff(end_ns) / 1e9, end_ns[1:]
    elif end_ns is not None and (start_s := pages[0].process_start_s) and start_s < end_ns[0] / 1e9:
        length_s = end_ns / 1e9 - start_s
    parts = sorted({row.labels.get(source.part_label or "", "") for own in rows.values() for row in own} - {""})
    for part in parts if len(parts) > 1 else [None]:
        own = rows if part is None else _of_part(source, rows, part)
        labels, suffix = _shared_labels(source, own), "" if part is None else f"/{part}"
        values = {quantity: _value(source, own, quantity, len(length_s)) for quantity in source.metrics}
        spreads = {spread: _buckets(own, names) for spread, names in source.histograms.items()}
        yield Series(
            instance=target + suffix,
            name=labels.get("pod", target) + suffix,
            engine=source.engine.name,
            origin="metrics",
            length_s=length_s,
            end_ns=end_ns,
            is_a_part=part is not None,
            is_since_start=len(pages) == 1,
            values={quantity: found for quantity, found in values.items() if found is not None},
            spreads=spreads,
            labels=labels,
            estimated=frozenset() if part is None else _shared_counts(source, rows),
        )


def _rows(source: SeriesSource, target: str, pages: list[Page], problems: list[str]) -> Rows:
    numbers: dict[Metric, int] = {}
    places = [[numbers.setdefault(metric, len(numbers)) for metric in page.values] for page in pages]
    table = np.full((len(numbers), len(pages)), np.nan)
    for column, (page, own) in enumerate(zip(pages, places, strict=True)):
        table[own, column] = list(page.values.values())
    table[~np.isfinite(table) | (table < 0)] = np.nan
    is_counter = np.array([metric.name.endswith(_COUNTER_ENDINGS) for metric in numbers])
    if len(pages) > 1:
        counters = table[is_counter]
        if not source.lists_zeros:
            counters[np.isfinite(counters).cumsum(axis=1) == 0] = 0
        starts_s = [table[row] for metric, row in numbers.items() if metric.name == PROCESS_START]
        has_moved = np.abs(np.diff(starts_s[0])) > 1 if starts_s else np.zeros(len(pages) - 1, bool)
        table[is_counter, 1:], restarts = _gains(counters, has_moved)
        if restarts.sum() >= max(_MOST_RESTARTS_TOLD, _TOO_MANY_RESTARTS_SHARE * len(restarts)):
            raise TracekitError(
                f"the counters of {target} fall between {restarts.sum():,} of {len(pages):,} pages, so they are "
                "several servers', as through a load balancer. Read each at its own address, or into its own folder"
            )
        problems += _restarts_in_words(target, pages, restarts, has_moved if starts_s else restarts)
        problems += _cut_pages(source, pages)
        table = table[:, 1:]
    rows, ranks = defaultdict(list), dict[object, list[str]]()
    for metric, row in numbers.items():
        labels = dict(metric.labels)
        rank = [labels.pop(name, "") for name in source.rank_labels]
        is_first_rank = ranks.setdefault((metric.name, *labels.items()), rank) == rank
        if is_first_rank and (is_counter[row] or not labels.get(source.breakdown_label or "")):
            rows[metric.name].append(_Row(labels, table[row]))
    return dict(rows)


def _gains(counters: Floats, has_moved: Mask) -> tuple[Floats, Mask]:
    """After a restart, every counter counts from zero. One that falls alone was cut off, and is passed over."""
    gains, restarts, last = np.empty_like(counters[:, 1:]), has_moved.copy(), counters[:, 0]
    for interval, now in enumerate(counters.T[1:]):
        has_fallen = now < last
        restarts[interval] |= has_fallen.sum() >= min(2, max((last > 0).sum(), 1))
        if restarts[interval]:
            last, has_fallen = np.zeros_like(last), np.zeros_like(has_fallen)
        gains[:, interval] = np.where(has_fallen, np.nan, now - last)
        last = np.where(np.isnan(now) | has_fallen, last, now)
    return gains, restarts


def _restarts_in_words(target: str, pages: list[Page], restarts: Mask, is_sure: Mask) -> list[str]:
    told = []
    for interval in np.flatnonzero(restarts)[:_MOST_RESTARTS_TOLD]:
        before, after = pages[interval], pages[interval + 1]
        when = f"between {before.title} and {after.title}"
        if after.at_ns:
            when = f"before {np.datetime64(after.at_ns // 10**9, 's')} UTC"
        lost = "What it did from the earlier page until then is lost"
        if not is_sure[interval]:
            told.append(
                f"The counters of {target} fell {when}, which is read as a restart. "
                "But its process is the same: are the pages out of order?"
            )
        else:
            hint = "" if after.at_ns else ". If these are two servers, give each a folder of its own"
            told.append(f"{target} restarted {when}. {lost}{hint}.")
    more = int(restarts.sum()) - len(told)
    return told + [f"{target} restarted {more:,} more times."] * bool(more)


def _cut_pages(source: SeriesSource, pages: list[Page]) -> list[str]:
    usual = max(len(page.values) for page in pages)
    cut = [page.title for page in pages if source.lists_zeros and not page.at_ns and len(page.values) < 0.9 * usual]
    others = f", and so do {len(cut) - 1:,} more" if len(cut) > 1 else ""
    return [f"{cut[0]} lacks metrics that other pages have{others}: is it cut off?"] if cut else []


def _of_part(source: SeriesSource, rows: Rows, part: str) -> Rows:
    """What is counted only for the whole server is shared out as the running requests are."""
    label, running = source.part_label or "", rows.get(source.metrics[Gauge.RUNNING][0].name, [])
    weights = {row.labels.get(label): np.nan_to_num(row.values) + 1e-9 for row in running}
    share = weights[part] / sum(weights.values()) if part in weights else 0

    def own(name: str, row: _Row) -> _Row:
        is_shared = label not in row.labels and name.endswith(_COUNTER_ENDINGS)
        return row._replace(values=row.values * share) if is_shared else row

    return {
        name: [own(name, row) for row in some if row.labels.get(label, part) == part] for name, some in rows.items()
    }


def _shared_counts(source: SeriesSource, rows: Rows) -> frozenset[Gauge | Count]:
    first_rows = {quantity: rows.get(picks[0].name, [])[:1] for quantity, picks in source.metrics.items()}
    return frozenset(one for one, own in first_rows.items() for row in own if source.part_label not in row.labels)


def _shared_labels(source: SeriesSource, rows: Rows) -> dict[str, str]:
    """Those that describe the instance."""
    first, *others = [row.labels for pick in source.metrics[Gauge.RUNNING] for row in rows.get(pick.name, [])] or [{}]
    return {name: text for name, text in first.items() if text and all(other.get(name) == text for other in others)}


def _value(source: SeriesSource, rows: Rows, quantity: Gauge | Count, size: int) -> Floats | None:
    for pick in source.metrics[quantity]:
        if pick.name in rows:
            own = [row for name in (pick.name, *pick.plus) for row in rows.get(name, [])]
            return _combined(quantity, [_picked(pick, row) for row in own if _matches(pick, row)], size)
    return np.zeros(size) if isinstance(quantity, Count) and not source.lists_zeros else None


def _matches(pick: Pick, row: _Row) -> bool:
    return all(row.labels.get(name) == text for name, text in pick.where.items())


def _picked(pick: Pick, row: _Row) -> Floats:
    return row.values if pick.value is None else np.where(np.isnan(row.values), np.nan, pick.value(row.labels))


def _combined(quantity: Gauge | Count, parts: Sequence[Floats], size: int) -> Floats:
    if not parts:
        return np.zeros(size)
    if quantity in (Gauge.KV_SHARE, *SETTINGS):
        return np.asarray(np.fmax.reduce(parts))
    return np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))


def _buckets(rows: Rows, names: tuple[str, ...]) -> Buckets:
    at_most = defaultdict[float, list[Floats]](list)
    for row in next((rows[f"{name}_bucket"] for name in names if f"{name}_bucket" in rows), []):
        with suppress(ValueError):
            at_most[float(row.labels.get("le", ""))].append(row.values)
    if not at_most:
        return Buckets.pooled([])
    edges = np.array([0, *sorted(at_most)])
    so_far = np.array([_combined(Count.REQUESTS, at_most[edge], 0) for edge in edges[1:]])
    numbers = np.diff(so_far, axis=0, prepend=0)
    # Where a bucket is missing or wrong, so is the whole interval's histogram.
    bucket, interval = np.nonzero((numbers > _ROUNDING) & (numbers >= -_ROUNDING).all(axis=0) & (edges[-1] == np.inf))
    return Buckets(edges[bucket], edges[bucket + 1], numbers[bucket, interval], interval)
