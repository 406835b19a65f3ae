"""The ledger from the engine's records, one elementary interval at a time, to check the SQL against."""

from collections import Counter
from itertools import pairwise

from instrumented_engine.records import Arrival, Departure, Pause, Step


def slow_ledgers(records, prices, alone_ns):
    """Key to phases. Only the fit is taken on trust: a row of `cost_models`, and by step, its decodes' cost alone."""
    steps = [record for record in records if isinstance(record, Step)]
    pauses = [record for record in records if isinstance(record, Pause)]
    departures = {record.key: record for record in records if isinstance(record, Departure)}
    own_shares = {step.step_id: _own_shares(step, pauses, prices, alone_ns.get(step.step_id)) for step in steps}
    return {
        record.key: _ledger(record, departures[record.key], steps, pauses, own_shares)
        for record in records
        if isinstance(record, Arrival) and record.key in departures
    }


def slow_token_times(records):
    """Key to the time of each of its tokens."""
    times = {record.key: [] for record in records if isinstance(record, Arrival)}
    for step in (record for record in records if isinstance(record, Step)):
        for key, tokens in zip(step.keys, step.output_tokens, strict=True):
            times[key] += [step.end_ns] * tokens
    return times


def _own_shares(step, pauses, prices, alone_ns):
    """Key to the share of the step's busy time that was that member's own."""
    paused_ns = sum(max(min(p.end_ns, step.end_ns) - max(p.start_ns, step.start_ns), 0) for p in pauses)
    busy_ns = step.end_ns - step.start_ns - paused_ns
    members = list(zip(step.keys, step.kinds, step.new_tokens, step.context_tokens, strict=True))
    decodes = [key for key, kind, *_ in members if kind == "decode"]
    work = {
        key: (prices.prompt_token_ns + 1e-6) * new + prices.prompt_pair_ns * new * (context + new / 2)
        for key, kind, new, context in members
        if kind != "decode"
    }
    decode_share = 0 if not decodes else 1 if not work else min(alone_ns / busy_ns, 1)
    prompt_shares = {key: (1 - decode_share) * own / sum(work.values()) for key, own in work.items()}
    return dict.fromkeys(decodes, decode_share) | prompt_shares


def _ledger(arrival, departure, steps, pauses, own_shares):
    key, end_ns = arrival.key, departure.end_ns
    own = [step for step in steps if key in step.keys]
    token_times = [step.end_ns for step in own if step.output_tokens[step.keys.index(key)]]
    evictions = [
        (step.start_ns, min((later.start_ns for later in own if later.start_ns > step.start_ns), default=end_ns))
        for step in steps
        if any(preemption.key == key for preemption in step.preemptions)
    ]

    def shares_at(at_ns):
        step = next((step for step in steps if step.start_ns <= at_ns < step.end_ns), None)
        if any(start <= at_ns < end for start, end in evictions):
            return {"preempted": 1}
        if at_ns < arrival.queued_ns:
            return {"frontend": 1}
        if not own or at_ns < own[0].start_ns:
            return {"queue": 1}
        if departure.status == "ok" and at_ns >= token_times[-1]:
            return {"delivery": 1}
        if any(pause.start_ns <= at_ns < pause.end_ns for pause in pauses):
            return {"host": 1}
        if step is None:
            return {"host" if at_ns < steps[-1].end_ns else "unexplained": 1}
        if key in step.keys and step.kinds[step.keys.index(key)] == "recompute":
            return {"recompute": 1}
        share = own_shares[step.step_id].get(key, 0)
        if token_times and at_ns >= token_times[0]:
            return {"decode": share, "interference": 1 - share}
        return {"prefill": share, "prefill_wait": 1 - share}

    edges = {arrival.arrival_ns, arrival.queued_ns, end_ns}
    edges.update(edge for span in (*steps, *pauses) for edge in (span.start_ns, span.end_ns))
    ledger = Counter()
    for start, end in pairwise(sorted(edge for edge in edges if arrival.arrival_ns <= edge <= end_ns)):
        ledger.update({phase: share * (end - start) for phase, share in shares_at(start).items()})
    return ledger
