"""What a diagnosis asks, in order: is the trace whole, is it the engine, is the device busy; then six steps."""

from collections.abc import Callable

from tracekit.diagnosis.checks import cohorts, device, inside_engine, kv, load, one_request, pools, streams, whole_trace
from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import Answer, CheckId

Check = Callable[[Inquiry], Answer]

PRELIMINARIES: dict[CheckId, Check] = {
    CheckId.WHOLE_TRACE: whole_trace.check,
    CheckId.INSIDE_ENGINE: inside_engine.check,
    CheckId.DEVICE: device.check,
}
SIX_STEPS: dict[CheckId, Check] = {
    CheckId.ONE_REQUEST: one_request.check,
    CheckId.COHORTS: cohorts.check,
    CheckId.LOAD: load.check,
    CheckId.STREAMS: streams.check,
    CheckId.KV: kv.check,
    CheckId.POOLS: pools.check,
}
