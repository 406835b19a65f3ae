"""One request's life, in the order of events. Estimated times start with "about"."""

from collections.abc import Iterator

from tracekit.diagnosis.case import Row, with_length
from tracekit.diagnosis.facts import PREDICTED, Fact
from tracekit.model.instances import is_predicted, viewpoint
from tracekit.store.database import Connection, row, rows, value

QUEUE_REASONS = {
    "running_step": "for the step already running",
    "host": "for the host",
    "max_seqs": "for a free slot",
    "token_budget": "for token budget",
    "kv_blocks": "for KV blocks",
    "policy": "for the batch to end",
    "adapters": "for room for its LoRA adapter",
    "grammar": "for its grammar to compile",
    "remote_kv": "for its KV to arrive from elsewhere",
    "unknown": "for reasons that the trace lacks",
}
PHASE_CLAUSES = {
    "frontend": "in the frontend",
    "queue": "in the queue",
    "prefill": "on its own prompt",
    "prefill_wait": "on others' work in those steps",
    "decode": "decoding",
    "interference": "behind others' prompts",
    "preempted": "preempted",
    "recompute": "recomputing",
    "kv_transfer": "moving KV",
    "host": "on the host",
    "delivery": "in delivery",
    "unexplained": "unexplained",
}
_MAX_PREEMPTIONS_TOLD = 3
_MAX_LABELS_TOLD = 8
_WORTH_TELLING_SHARE = 0.01


def tell(db: Connection, request_no: int) -> list[Fact]:
    request = row(
        db, "SELECT *, start_ns - origin_ns AS arrival_ns FROM _requests, _origin WHERE request_no = ?", request_no
    )
    return [
        *[PREDICTED] * is_predicted(db),
        *_arrival(db, request),
        *_labels(db, request_no),
        *_until_first_token(db, request),
        *_stream(db, request),
        *_preemptions(db, request_no),
        *_ending(db, request),
        *_harm_done(db, request),
    ]


def breakdown(db: Connection, request_no: int, stage: str) -> list[Fact]:
    """The phases of one stage in their usual order, less the negligible."""
    query = """
        FROM _ledger JOIN (SELECT DISTINCT phase, position FROM _phases) USING (phase)
        WHERE request_no = ? AND stage = ?
        QUALIFY ns >= ? * sum(ns) OVER () ORDER BY position
    """
    return [
        Fact("about " * entry["is_estimate"] + "{phase_ns} " + PHASE_CLAUSES[entry["phase"]], phase_ns=entry["ns"])
        for entry in rows(db, query, request_no, stage, _WORTH_TELLING_SHARE)
    ]


def _arrival(db: Connection, request: Row) -> Iterator[Fact]:
    query = """
        SELECT list(name ORDER BY since_ns) FROM (
            SELECT name, min(since_ns) AS since_ns FROM _all_stays JOIN _instance_names USING (instance)
            WHERE request_no = ? GROUP BY name
        )
    """
    first, *later = value(db, query, request["request_no"])
    where = " on {first}" if viewpoint(db) == "engine" else ""
    prompt = "a prompt of unknown length" if request["input_tokens"] is None else "{input_tokens:prompt token}"
    cached = ", {cached_tokens:,} of them cached." if request["cached_tokens"] else "."
    cached += " A KV connector supplied {remote_tokens:token}." if request["remote_tokens"] else ""
    yield Fact(
        "Request {request_id} arrived"
        + where
        + " at {arrived_at_ns}, {arrival_ns} into the run, with "
        + prompt
        + cached,
        **request,
        first=first,
        arrived_at_ns=request["start_ns"],
    )
    if later:
        yield Fact("It went on to {later}.", later=later)
    if request["lost_tokens"]:
        yield Fact("The cache could have supplied {lost_tokens:,} more ({miss_reason}).", **request)


def _labels(db: Connection, request_no: int) -> Iterator[Fact]:
    """Those that say who sent it come before its sampling options."""
    query = "FROM _own_labels WHERE request_no = ? ORDER BY starts_with(attribute, 'gen_ai.request.'), attribute"
    labels = [Fact("{attribute}={value}", **label) for label in rows(db, query, request_no)]
    if len(labels) > _MAX_LABELS_TOLD:
        labels[_MAX_LABELS_TOLD:] = [Fact("{n:more label}", n=len(labels) - _MAX_LABELS_TOLD)]
    if labels:
        yield Fact("It had {labels}.", labels=labels)


def _until_first_token(db: Connection, request: Row) -> Iterator[Fact]:
    request_no = request["request_no"]
    if request["tokenize_ns"] is not None:
        yield Fact("Tokenizing took {tokenize_ns}.", **request)
    query = """
        SELECT reason, ns AS wait_ns, sum(ns) OVER () AS total_ns FROM _queue_reasons WHERE request_no = ?
        QUALIFY ns >= ? * total_ns ORDER BY ns DESC
    """
    if waits := rows(db, query, request_no, _WORTH_TELLING_SHARE):
        why = [
            Fact(
                "{wait_ns} " + QUEUE_REASONS.get(wait["reason"], "for a reason of the engine's own ({reason})"), **wait
            )
            for wait in waits
        ]
        is_inferred = request["method"] == "client" and request["queued_ns"] is None
        about = "about " if request["step_wait_ns"] or is_inferred else ""
        yield Fact("It queued for " + about + "{total_ns}: {why}.", total_ns=waits[0]["total_ns"], why=why)
    query = """
        SELECT count(*) AS steps, min(step_id) AS step_id, min(start_ns) - ? AS began_ns
        FROM _prompt_shares JOIN _steps USING (step_no) WHERE request_no = ? AND kind = 'prefill'
    """
    if (chunks := row(db, query, request["start_ns"], request_no))["steps"]:
        yield Fact("Its prefill began at {began_ns}, in step {step_id}, and took {steps:step}.", **chunks)
    if request["ttft_ns"] is not None:
        yield Fact("Its first token came at {ttft_ns}: {phases}.", **request, phases=breakdown(db, request_no, "ttft"))
    elif request["output_tokens"]:
        yield Fact("The step that made its first token is not in the trace.")


def _stream(db: Connection, request: Row) -> Iterator[Fact]:
    if request["tpot_ns"] is None:
        return
    yield Fact(
        "It streamed {tokens:more token}, {tpot_ns} apart on average: {phases}.",
        tokens=request["output_tokens"] - 1,
        tpot_ns=request["tpot_ns"],
        phases=breakdown(db, request["request_no"], "stream"),
    )
    if request["worst_gap_ns"] is not None:
        yield _worst_gap(db, request)
        return
    for top in _costliest_prompt(db, request["request_no"]):
        yield Fact(
            "Single gaps are not recorded. The prompt that cost it most, about {stall_ns}, was that of {culprit} "
            "({tokens:token}).",
            **top,
        )


def _worst_gap(db: Connection, request: Row) -> Fact:
    query = """
        SELECT token_no, token.gap_ns, step_no, step_id, time_ns - token.gap_ns AS since_ns, time_ns
        FROM _tokens AS token LEFT JOIN _steps USING (step_no)
        WHERE request_no = ? ORDER BY token.gap_ns DESC NULLS LAST, token_no LIMIT 1
    """
    gap = row(db, query, request["request_no"])
    if request["method"] == "client":
        query = """
            FROM _client_stall_parts JOIN _requests ON request_no = culprit_no
            WHERE victim_no = ? AND time_ns = ? ORDER BY ns DESC, request_no LIMIT 1
        """
        for top in rows(db, query, request["request_no"], gap["time_ns"]):
            template = "Its worst gap was {gap_ns}; about {stall_ns} of it was the prompt of {who}."
            return Fact(template, **gap, stall_ns=top["ns"], who=with_length(top))
    if gap["step_no"] is None:
        return Fact("Its worst gap was {gap_ns}.", **gap)
    template = "Its worst gap was {gap_ns}, before token {token_no} (step {step_id})"
    in_gap = f"step_no IN (SELECT step_no FROM _steps WHERE step_no <= {gap['step_no']} AND end_ns > {gap['since_ns']})"
    for top in _costliest_prompt(db, request["request_no"], in_gap):
        return Fact(template + "; about {stall_ns} of it was the prompt of {culprit} ({tokens:token}).", **gap, **top)
    return Fact(template + ".", **gap)


def _costliest_prompt(db: Connection, request_no: int, condition: str = "true") -> list[Row]:
    query = f"""
        SELECT request_id AS culprit, coalesce(input_tokens, 0) AS tokens, sum(ns) AS stall_ns
        FROM _stalls JOIN _requests ON request_no = culprit_no
        WHERE victim_no = ? AND {condition}
        GROUP BY request_no, request_id, input_tokens ORDER BY stall_ns DESC, request_no LIMIT 1
    """
    return rows(db, query, request_no)


def _preemptions(db: Connection, request_no: int) -> Iterator[Fact]:
    query = "SELECT *, end_ns - start_ns AS out_ns FROM preemptions WHERE request_no = ? ORDER BY start_ns"
    evictions = rows(db, query, request_no)
    for eviction in evictions[:_MAX_PREEMPTIONS_TOLD]:
        when = "It" if eviction["step_id"] is None else "In step {step_id} it"
        by = " by {by_request_id}" if eviction["by_request_id"] else ""
        if eviction["by_request_id"] == eviction["request_id"]:
            by = " by its own growth"
        lost = ", losing the KV of {discarded_tokens:,} tokens." if eviction["discarded_tokens"] else "."
        yield Fact(when + " was preempted" + by + " for {out_ns}" + lost, **eviction)
    if len(evictions) > _MAX_PREEMPTIONS_TOLD:
        yield Fact("It was preempted {times:more time}.", times=len(evictions) - _MAX_PREEMPTIONS_TOLD)


def _ending(db: Connection, request: Row) -> Iterator[Fact]:
    ending = "It was still open" if request["status"] == "unfinished" else "It ended ({status})"
    out = "." if request["output_tokens"] is None else ", with {output_tokens:token} out."
    yield Fact(ending + " after {e2e_ns}" + out, **request)
    for client in rows(db, "FROM _clients WHERE request_no = ?", request["request_no"]):
        first = "no token" if client["ttft_ns"] is None else "a first token at {ttft_ns}"
        yield Fact("Its client saw " + first + ", and an end ({status}) at {e2e_ns}.", **client)


def _harm_done(db: Connection, request: Row) -> Iterator[Fact]:
    request_no = request["request_no"]
    query = "FROM _harm('_requests', $2::BIGINT, $3::BIGINT) WHERE request_no = $1"
    harms = rows(db, query, request_no, request["start_ns"], request["end_ns"])
    for harm in harms:
        about = "about " * harm["is_estimate"]
        if harm["interference_ns"]:
            streams = value(db, "SELECT count(DISTINCT victim_no) FROM _stalls WHERE culprit_no = ?", request_no)
            template = "Its prompt stalled {streams:stream}, by " + about + "{interference_ns} in all."
            yield Fact(template, streams=streams, **harm)
        if harm["queue_delay_ns"]:
            yield Fact("Requests in the queue waited " + about + "{queue_delay_ns} in all behind its prompt.", **harm)
    if request["method"] == "client":
        return
    query = """
        SELECT count(DISTINCT p.request_no) AS victims, sum(end_ns - start_ns) AS out_ns
        FROM _preemptions AS p JOIN _keys AS keys ON keys.instance = p.instance AND keys.key = p.by_key
        WHERE keys.request_no = $1 AND p.request_no != $1
    """
    if (displaced := row(db, query, request_no))["victims"]:
        yield Fact("It displaced {victims:request} from the KV cache, for {out_ns} in all.", **displaced)
    elif not harms:
        yield Fact("The trace shows no request held up by its prompt.")
