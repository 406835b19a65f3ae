"""Pipeline parallelism: several steps are on their way at once, and each waits at every stage for the one before."""

import numpy as np

from tracekit.model.step_cost import Floats
from tracekit.store.database import Connection, row

_MOST_STAGES = 64
_DECLARED = """
    SELECT
        max(_int(attributes, 'tracekit.engine.pipeline_stages')) AS stages,
        bool_or(_flag(attributes, 'tracekit.engine.overlaps_steps')) AS is_async
    FROM _run_resources WHERE instance = ?
"""


def count_stages(db: Connection, instance: str, busy_ns: Floats, overlaps_ns: Floats) -> int:
    """As declared. Else by the most steps on their way at once, if it is known whether one is just scheduled ahead."""
    if not overlaps_ns.any():
        return 1
    stages, is_async = row(db, _DECLARED, instance).values()
    if stages is None and is_async is not None:
        ends_ns = np.cumsum(busy_ns)
        ended = np.searchsorted(ends_ns, ends_ns - busy_ns - overlaps_ns, side="right")
        stages = int((np.arange(len(ended)) + 1 - ended).max()) - is_async
    return min(max(stages or 1, 1), _MOST_STAGES)


def time_alone_ns(busy_ns: Floats, overlaps_ns: Floats, stages: int) -> Floats:
    """What each step would have taken with the pipeline to itself, if the stages are equal.

    `busy_ns` runs from its predecessor's end, and `overlaps_ns` is how long before that it was scheduled. It ends when
    the stage that held it up longest has let it go and the rest have run, which gives its time in a stage.
    """
    alone_ns, leads_ns = [], [0.0] * stages  # How long before its end the last step left each stage.
    for own_ns, overlap_ns in zip(busy_ns.tolist(), overlaps_ns.tolist(), strict=True):
        stage_ns = min(
            (own_ns + overlap_ns) / stages, *((own_ns + lead_ns) / (stages - n) for n, lead_ns in enumerate(leads_ns))
        )
        at_ns = -overlap_ns
        for stage, lead_ns in enumerate(leads_ns):
            at_ns = max(at_ns, -lead_ns) + stage_ns
            leads_ns[stage] = own_ns - at_ns
        alone_ns.append(stages * stage_ns)
    return np.maximum(alone_ns, 1.0)
