"""The steps of the diagnosis order that outlines answer differently, and what outlines cannot show."""

from tracekit.database import Connection, row, value
from tracekit.diagnosis import checks, integrity, pools
from tracekit.diagnosis.engines import engine_of
from tracekit.diagnosis.results import Check
from tracekit.diagnosis.targets import Targets
from tracekit.sql.build import dialect
from tracekit.wording import count, duration, percent, series


def last_steps(db: Connection, causes: set[str]) -> list[Check]:
    return [_uneven_streams(db, causes), _kv_pressure(db, causes), _pools(db, causes)]


def cannot_tell(db: Connection, targets: Targets) -> list[str]:
    engine, limits = engine_of(db), []
    if not value(db, "SELECT count(gap_ns) FROM tokens"):
        limits.append(f"ITL, the worst gap, or what any step held: there are no token times. {engine.see_more}")
    if value(db, "SELECT count(*) FROM _borrowers"):
        limits.append("The engine's own gaps between tokens: ITL and the worst gap here are as the client saw them.")
    if _sees_preemption(db):
        limits.append(f"How full the KV pool was, or whether the queue waited for it: see {engine.kv_gauges}.")
    else:
        limits.append(
            f"Whether KV pressure played a part: {engine.title}'s spans hide preemption inside prefill and decode, "
            f"and give no reason for a wait. See {engine.kv_gauges}."
        )
    has_hits = value(db, "SELECT count(cached_tokens) FROM requests")
    limits += [
        "Whether prefix reuse was missed: " + ("misses have no reason." if has_hits else "no cache hit is recorded."),
        "Whether the host paused: a pause would pass for prefill, decode or the frontend.",
        "Exactly whose prompt held up whom: that is inferred from where requests overlap in time.",
        "Anything about requests that left no span: "
        + ("those still open" if dialect(db) == "sglang" else "those aborted, refused or still open")
        + ", and any that a sampler dropped. They may be the slowest, or the culprits.",
    ]
    if (share := integrity.unexplained_share(db)) >= 0.005:
        limits.append(f"Where {percent(share)} of request time went: those requests' spans lack their stages.")
    return limits + checks.bundled_tokens(db) + integrity.missing_inputs(db, targets)


def slow_streams(db: Connection) -> str:
    """Empty if there are none."""
    slow = row(db, "SELECT count(*) AS n, max(ratio) AS ratio FROM _slow_streams SEMI JOIN requests USING (request_no)")
    if not slow["n"]:
        return ""
    return (
        f"{count(slow['n'], 'stream')} ran up to {slow['ratio']:.1f} times slower than those beside them, "
        "as preempted ones do."
    )


def _sees_preemption(db: Connection) -> bool:
    return bool(value(db, "SELECT is_seen FROM _phases WHERE phase = 'preempted'") and _sees_prompts(db))


def _sees_prompts(db: Connection) -> bool:
    return bool(value(db, "SELECT count(*) FROM _prompt_windows"))


def _uneven_streams(db: Connection, causes: set[str]) -> Check:
    seen = row(
        db,
        """
        SELECT
            median(gap_ns) AS gap_ns, max(gap_ns) AS worst_ns,
            (SELECT median(tpot_ns) FROM requests) AS tpot_ns, (SELECT max(tpot_ns) FROM requests) AS worst_tpot_ns,
            (SELECT coalesce(sum(ns) FILTER (phase = 'interference'), 0) / sum(ns) FROM ledger WHERE stage = 'stream')
                AS lost_share
        FROM tokens
        """,
    )
    has_gaps = seen["gap_ns"] is not None
    if not has_gaps and seen["tpot_ns"] is None:
        return Check("Uneven streams", "cannot_tell", "No request is known to have had two tokens.")
    summary = (
        f"The median gap is {duration(seen['gap_ns'])} and the worst {duration(seen['worst_ns'])}."
        if has_gaps
        else f"Single gaps are not recorded. A request's mean gap is {duration(seen['tpot_ns'])} in the median, and "
        f"{duration(seen['worst_tpot_ns'])} at worst."
    )
    if _sees_prompts(db):
        summary += f" Prompts took about {percent(seen['lost_share'] or 0)} of stream time."
    if found := causes & {"prefill_interference", "small_token_budget", "slow_decode"}:
        return Check("Uneven streams", "found", f"{summary} See {series(sorted(found))}.")
    return Check("Uneven streams", "clear" if has_gaps else "cannot_tell", summary)


def _kv_pressure(db: Connection, causes: set[str]) -> Check:
    summary = f"Neither preemption nor KV use is recorded, so this is not ruled out. {slow_streams(db)}".strip()
    if _sees_preemption(db):
        retractions = value(db, "SELECT count(*) FROM preemptions")
        summary = f"{count(retractions, 'retraction')}. KV use is not recorded, so waits for it are not ruled out."
    if (hit_share := value(db, "SELECT sum(cached_tokens) / nullif(sum(input_tokens), 0) FROM requests")) is not None:
        summary += f" The cache supplied {percent(hit_share)} of prompt tokens."
    return Check("KV pressure", "found" if "kv_pressure" in causes else "cannot_tell", summary)


def _pools(db: Connection, causes: set[str]) -> Check:
    if causes & {"prefill_interference", "small_token_budget"}:
        return Check(pools.NAME, "cannot_tell", "Try chunking first. Weighing pools against it needs each step's work.")
    if not _sees_prompts(db) or not value(db, "SELECT count(tpot_ns) FROM requests"):
        return Check(pools.NAME, "cannot_tell", "That needs to know when prompts ran, and streams beside them.")
    return Check(pools.NAME, "clear", "By estimate, prompts are not what holds streams up, so pools would not help.")
