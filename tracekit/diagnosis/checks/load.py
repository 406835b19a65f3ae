"""Step 3: under load, did the same work take longer, or did requests only wait longer for it?"""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.contrast import STEP_SLOWDOWN, Contrast
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.store.database import row, value

_OF_STEPS = frozenset({"slow_instance", "slow_period", "batch_size_cliff", "low_acceptance"})
_TTFT_GROWTH = 2.0
# A busy engine always costs the running step and a share of the next, which an idle one does not.
_GROWTH_STEPS = 3


def check(inquiry: Inquiry) -> Answer:
    if inquiry.is_client_only:
        return _from_the_client(inquiry)
    if (contrast := inquiry.contrast) is None:
        return Answer("cannot_tell", Fact("There are too few requests, or the load never varies. Try --baseline."))
    waits, grown_phase = _waits(contrast, value(inquiry.db, "SELECT max(typical_step_ns) FROM instances") or 0)
    same_work = "The same decode work takes {ratio:.2f} times as long"
    ratio, is_slower = contrast.step_ratio, True
    if slower := sorted(inquiry.causes & _OF_STEPS):
        return Answer("found", paragraph(waits, Fact("The steps themselves are slower: see {causes}.", causes=slower)))
    if (contrast.prompt_step_ratio or 0) >= STEP_SLOWDOWN:
        ratio = contrast.prompt_step_ratio
        steps = "Steps with like prompts take {ratio:.2f} times as long, so the steps themselves are slower."
    elif ratio is None:
        steps, is_slower = "Too few steps have like work to compare their pace.", False
    elif ratio >= STEP_SLOWDOWN:
        steps = same_work + ", so the steps themselves are slower."
    else:
        so = ", so this is queueing or admission, not slower kernels." if grown_phase == "queue" else "."
        steps, is_slower = same_work + so, False
    return Answer("found" if is_slower or grown_phase else "clear", paragraph(waits, Fact(steps, ratio=ratio)))


def _waits(contrast: Contrast, step_ns: int) -> tuple[Fact, str | None]:
    """With the phase that grew most, if the wait for a first token grew much."""
    quiet_ns, loaded_ns = sum(contrast.quiet_phases_ns.values()), sum(contrast.loaded_phases_ns.values())
    growth = {phase: ns - contrast.quiet_phases_ns.get(phase, 0) for phase, ns in contrast.loaded_phases_ns.items()}
    phase = max(growth, key=growth.__getitem__)
    grew = loaded_ns >= max(_TTFT_GROWTH * quiet_ns, quiet_ns + _GROWTH_STEPS * step_ns)
    template = "Mean TTFT is {quiet_ns} in quiet stretches and {loaded_ns} in busy ones"
    if contrast.has_baseline:
        template = "Mean TTFT is {quiet_ns} in the baseline and {loaded_ns} in this run"
    if grew and phase == "prefill":
        template, grew = template + ", mostly from their own prefill, not from waiting.", False
    else:
        template += "; most of the growth is {phase}." if grew else "."
    return Fact(template, quiet_ns=quiet_ns, loaded_ns=loaded_ns, phase=phase), phase if grew else None


def _from_the_client(inquiry: Inquiry) -> Answer:
    if value(inquiry.db, "SELECT bool_or(sending = 'unknown') FROM _client_requests"):
        return Answer("cannot_tell", Fact("That needs to know when each request was sent."))
    ttft = row(
        inquiry.db,
        """
        SELECT avg(ttft_ns) FILTER (load = 'quiet') AS quiet_ns, avg(ttft_ns) FILTER (load = 'loaded') AS loaded_ns
        FROM requests JOIN arrival_load USING (request_no)
        """,
    )
    waits = Fact("Mean TTFT is {quiet_ns} in quiet stretches and {loaded_ns} in busy ones.", **ttft)
    varies = None not in ttft.values()
    if "queueing" in inquiry.causes:
        queue = Fact("Requests waited to be admitted: see queueing. Slower steps would fill the slots too.")
        return Answer("found", paragraph(waits if varies else None, queue))
    blind = Fact("A client cannot tell slower steps from a queue that has no fixed limit.")
    return Answer("cannot_tell", paragraph(waits, blind) if varies else Fact("The load never varies."))
