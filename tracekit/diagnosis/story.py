"""One request's life, in words."""

from typing import Any

from tracekit.database import Connection, row, rows
from tracekit.diagnosis.integrity import PREDICTED, is_predicted
from tracekit.errors import TracekitError
from tracekit.wording import count, duration, series

_QUEUE_REASONS = {
    "running_step": "for the step already running",
    "host": "for the host",
    "max_seqs": "for a free slot",
    "token_budget": "for token budget",
    "kv_blocks": "for KV blocks",
    "policy": "for the batch to end",
    "unknown": "for reasons that the trace lacks",
}
PHASE_WORDS = {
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


def find_requests(db: Connection, request_id: str) -> list[int]:
    """Ids can repeat, so this may find several; a span id finds one."""
    found = rows(db, "SELECT request_no FROM requests WHERE ? IN (request_id, span_id) ORDER BY 1", request_id)
    if not found:
        example = row(db, "SELECT first(request_id ORDER BY request_no) AS id FROM requests")["id"]
        raise TracekitError(f"no request has the id {request_id!r}; ids in this trace look like {example!r}")
    return [request["request_no"] for request in found]


def tell(db: Connection, request_no: int) -> list[str]:
    """Sentences, in the order of events. Estimated times start with "about"."""
    request = row(db, "FROM _requests, _origin WHERE request_no = ?", request_no)
    cached = f", {request['cached_tokens']:,} of them cached" if request["cached_tokens"] else ""
    prompt = (
        "a prompt of unknown length"
        if request["input_tokens"] is None
        else count(request["input_tokens"], "prompt token")
    )
    story = [
        f"Request {request['request_id']} arrived {duration(request['start_ns'] - request['origin_ns'])} into the "
        f"run with {prompt}{cached}."
    ]
    if request["lost_tokens"]:
        story.append(f"The cache could have supplied {request['lost_tokens']:,} more ({request['miss_reason']}).")
    story += _until_first_token(db, request)
    story += _stream(db, request)
    story += _preemptions(db, request_no)
    ending = "It was still open" if request["status"] == "unfinished" else f"It ended ({request['status']})"
    out = "" if request["output_tokens"] is None else f", with {count(request['output_tokens'], 'token')} out"
    story.append(f"{ending} after {duration(request['e2e_ns'])}{out}.")
    for client in rows(db, "FROM _clients WHERE request_no = ?", request_no):
        first = "no token" if client["ttft_ns"] is None else f"a first token at {duration(client['ttft_ns'])}"
        story.append(f"Its client saw {first}, and an end ({client['status']}) at {duration(client['e2e_ns'])}.")
    return [PREDICTED] * is_predicted(db) + story


def breakdown(db: Connection, request_no: int, stage: str) -> str:
    """The phases of one stage in their usual order, less those under 1% of it."""
    entries = rows(
        db,
        """
        FROM _ledger JOIN _phases USING (phase) WHERE request_no = ? AND stage = ?
        QUALIFY 1e2 * ns >= sum(ns) OVER () ORDER BY position
        """,
        request_no,
        stage,
    )
    return series(
        f"{'about ' if entry['is_estimate'] else ''}{duration(entry['ns'])} {PHASE_WORDS[entry['phase']]}"
        for entry in entries
    )


def _until_first_token(db: Connection, request: dict[str, Any]) -> list[str]:
    request_no = request["request_no"]
    story = []
    if request["tokenize_ns"] is not None:
        story.append(f"Tokenizing took {duration(request['tokenize_ns'])}.")
    waits = rows(
        db,
        """
        SELECT *, sum(ns) OVER () AS total_ns FROM _queue_reasons WHERE request_no = ?
        QUALIFY 1e2 * ns >= total_ns ORDER BY ns DESC
        """,
        request_no,
    )
    if waits:
        why = series(f"{duration(w['ns'])} {_QUEUE_REASONS.get(w['reason'], w['reason'])}" for w in waits)
        about = "about " if request["step_wait_ns"] else ""
        story.append(f"It queued for {about}{duration(waits[0]['total_ns'])}: {why}.")
    chunks = row(
        db,
        """
        SELECT count(*) AS steps, min(step_id) AS step_id, min(start_ns) AS start_ns
        FROM _prompt_shares JOIN _steps USING (step_no) WHERE request_no = ? AND kind = 'prefill'
        """,
        request_no,
    )
    if chunks["steps"]:
        story.append(
            f"Its prefill began at {duration(chunks['start_ns'] - request['start_ns'])}, in step "
            f"{chunks['step_id']}, and took {count(chunks['steps'], 'step')}."
        )
    if request["ttft_ns"] is not None:
        story.append(f"Its first token came at {duration(request['ttft_ns'])}: {breakdown(db, request_no, 'ttft')}.")
    elif request["output_tokens"]:
        story.append("The step that made its first token is not in the trace.")
    return story


def _stream(db: Connection, request: dict[str, Any]) -> list[str]:
    if request["tpot_ns"] is None:
        return []
    request_no = request["request_no"]
    story = [
        f"It streamed {count(request['output_tokens'] - 1, 'more token')}, {duration(request['tpot_ns'])} apart on "
        f"average: {breakdown(db, request_no, 'stream')}."
    ]
    if request["worst_gap_ns"] is None:
        return story + _overlapping_prompts(db, request_no)
    if request["worst_gap_step_no"] is None:
        return [*story, f"Its worst gap was {duration(request['worst_gap_ns'])}."]
    gap = row(
        db,
        """
        SELECT token_no, step_no, step_id, time_ns - gap_ns AS since_ns FROM _tokens JOIN _steps USING (step_no)
        WHERE request_no = ? ORDER BY gap_ns DESC NULLS LAST, token_no LIMIT 1
        """,
        request_no,
    )
    worst = (
        f"Its worst gap was {duration(request['worst_gap_ns'])}, before token {gap['token_no']} (step {gap['step_id']})"
    )
    culprits = rows(
        db,
        """
        SELECT request_id, input_tokens, sum(ns) AS ns
        FROM _stalls JOIN _steps AS step USING (step_no) JOIN _requests ON request_no = culprit_no
        WHERE victim_no = ? AND step_no <= ? AND step.end_ns > ?
        GROUP BY ALL ORDER BY 3 DESC LIMIT 1
        """,
        request_no,
        gap["step_no"],
        gap["since_ns"],
    )
    for culprit in culprits:
        worst += (
            f"; about {duration(culprit['ns'])} of it was the prompt of {culprit['request_id']} "
            f"({count(culprit['input_tokens'] or 0, 'token')})"
        )
    return [*story, f"{worst}."]


def _overlapping_prompts(db: Connection, request_no: int) -> list[str]:
    query = """
        SELECT request_id, input_tokens, ns FROM _stalls JOIN _requests ON request_no = culprit_no
        WHERE victim_no = ? ORDER BY ns DESC LIMIT 1
    """
    return [
        f"Single gaps are not recorded. The prompt that cost it most, about {duration(top['ns'])}, was that of "
        f"{top['request_id']} ({count(top['input_tokens'] or 0, 'token')})."
        for top in rows(db, query, request_no)
    ]


def _preemptions(db: Connection, request_no: int) -> list[str]:
    evictions = rows(db, "FROM preemptions WHERE request_no = ? ORDER BY start_ns", request_no)
    story = []
    for eviction in evictions[:_MAX_PREEMPTIONS_TOLD]:
        by = "its own growth" if eviction["by_request_id"] == eviction["request_id"] else eviction["by_request_id"]
        lost = f", losing the KV of {eviction['discarded_tokens']:,} tokens" if eviction["discarded_tokens"] else ""
        when = "It" if eviction["step_id"] is None else f"In step {eviction['step_id']} it"
        story.append(
            f"{when} was preempted{f' by {by}' if by else ''} for "
            f"{duration(eviction['end_ns'] - eviction['start_ns'])}{lost}."
        )
    if len(evictions) > _MAX_PREEMPTIONS_TOLD:
        story.append(f"It was preempted {count(len(evictions) - _MAX_PREEMPTIONS_TOLD, 'more time')}.")
    return story
