"""The ledger from the engine's records, one elementary interval at a time, to check the SQL against."""

from collections import Counter
from itertools import pairwise

from instrumented_engine.records import Arrival, Departure, Pause, Step


def slow_ledgers(records):
    """Key to phases. The two estimated pairs are merged, as `own_prefill` and `stream`."""
    steps = [record for record in records if isinstance(record, Step)]
    pauses = [record for record in records if isinstance(record, Pause)]
    departures = {record.key: record for record in records if isinstance(record, Departure)}
    return {
        record.key: _ledger(record, departures[record.key], steps, pauses)
        for record in records
        if isinstance(record, Arrival) and record.key in departures
    }


def _ledger(arrival, departure, steps, pauses):
    key, end_ns = arrival.key, departure.end_ns
    own = [step for step in steps if key in step.keys]
    token_times = [step.end_ns for step in own if step.output_tokens[step.keys.index(key)]]
    evictions = [
        (step.start_ns, min((later.start_ns for later in own if later.start_ns > step.start_ns), default=end_ns))
        for step in steps
        if any(preemption.key == key for preemption in step.preemptions)
    ]

    def phase_at(at_ns):
        step = next((step for step in steps if step.start_ns <= at_ns < step.end_ns), None)
        if any(start <= at_ns < end for start, end in evictions):
            return "preempted"
        if at_ns < arrival.queued_ns:
            return "frontend"
        if not own or at_ns < own[0].start_ns:
            return "queue"
        if departure.status == "ok" and at_ns >= token_times[-1]:
            return "delivery"
        if any(pause.start_ns <= at_ns < pause.end_ns for pause in pauses):
            return "host"
        if step is None:
            return "host" if at_ns < steps[-1].end_ns else "unexplained"
        if key in step.keys and step.kinds[step.keys.index(key)] == "recompute":
            return "recompute"
        return "stream" if token_times and at_ns >= token_times[0] else "own_prefill"

    edges = {arrival.arrival_ns, arrival.queued_ns, end_ns}
    edges.update(edge for span in (*steps, *pauses) for edge in (span.start_ns, span.end_ns))
    ledger = Counter()
    for start, end in pairwise(sorted(edge for edge in edges if arrival.arrival_ns <= edge <= end_ns)):
        ledger[phase_at(start)] += end - start
    return ledger
