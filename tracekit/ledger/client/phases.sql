-- Books what the server reported, and what was inferred. The rest is unexplained.

-- When each prompt that froze streams ran: for as long as it held up any one of them, until its first token.
CREATE TEMP TABLE _client_prompt_runs AS
WITH lengths AS (
    SELECT culprit_no AS request_no, max(ns) AS length_ns
    FROM (SELECT culprit_no, sum(ns) AS ns FROM _client_stall_parts GROUP BY culprit_no, victim_no) GROUP BY ALL
)
SELECT
    request_no AS culprit_no, instance, greatest(first_token_ns - length_ns, sent_ns)::BIGINT AS since_ns,
    first_token_ns AS until_ns
FROM lengths JOIN _client_requests USING (request_no)
-- Of prompts that shared a step, the largest stands for all.
QUALIFY row_number() OVER (PARTITION BY instance, first_token_ns ORDER BY length_ns DESC, request_no) = 1;

-- A request that came while such a prompt ran, and got no token until it was over. One that was there before it
-- waited for something else.
CREATE TEMP TABLE _client_waits_behind AS
WITH ready AS (
    SELECT *, coalesce(freed_ns, sent_ns) AS ready_ns FROM _client_requests LEFT JOIN _client_handovers USING (request_no)
)
SELECT request_no, culprit_no, ready_ns AS start_ns, least(until_ns, scheduled_ns, first_token_ns) AS end_ns
FROM ready ASOF JOIN _client_prompt_runs AS run ON run.instance = ready.instance AND ready_ns < until_ns
WHERE ready_ns > since_ns AND culprit_no != request_no AND first_token_ns >= until_ns
    AND least(until_ns, scheduled_ns) > ready_ns;

CREATE TEMP VIEW _client_claims AS
WITH
    -- One that got no token waited for a slot for as long as others that came after it did.
    given_up AS (
        SELECT unserved.request_no, least(unserved.end_ns, later.freed_ns) AS freed_ns
        FROM (FROM _client_requests WHERE first_token_ns IS NULL AND status = 'aborted') AS unserved
        ASOF JOIN (
            FROM _client_requests LEFT JOIN _client_handovers USING (request_no) WHERE first_token_ns IS NOT NULL
        ) AS later ON later.instance = unserved.instance AND later.sent_ns >= unserved.sent_ns
        WHERE later.freed_ns IS NOT NULL
    ),
    facts AS (
        SELECT request.*, freed_ns, behind.start_ns AS behind_from_ns, behind.end_ns AS behind_until_ns
        FROM _client_requests AS request
        LEFT JOIN (FROM _client_handovers UNION ALL FROM given_up) USING (request_no)
        LEFT JOIN _client_waits_behind AS behind USING (request_no)
    )
SELECT request_no, rank, state, from_ns AS start_ns, to_ns AS end_ns
FROM facts, (VALUES
    (1, 'prefill', scheduled_ns, first_token_ns - buffered_ns),
    (2, 'decode', first_token_ns - buffered_ns, first_token_ns),
    (3, 'max_seqs', coalesce(queued_ns, sent_ns), freed_ns),
    (4, 'running_step', behind_from_ns, behind_until_ns),
    (5, 'unknown', queued_ns, scheduled_ns),
    (6, 'unexplained', start_ns, coalesce(first_token_ns, end_ns))
) AS claim(rank, state, from_ns, to_ns);

-- Each request from end to end. `reason` is the queue's.
CREATE TEMP TABLE _client_pieces AS
WITH
    stalls AS (
        SELECT victim_no AS request_no, time_ns - sum(ns) AS start_ns, time_ns AS end_ns FROM _client_stall_parts
        GROUP BY victim_no, time_ns
    ),
    between_stalls AS (
        SELECT
            request_no, lag(end_ns) OVER (PARTITION BY request_no ORDER BY end_ns, start_ns) AS from_ns, start_ns AS to_ns
        FROM (FROM stalls UNION ALL SELECT request_no, end_ns, end_ns FROM _client_requests)
    ),
    flowing AS (
        SELECT
            request_no, coalesce(from_ns, first_token_ns) AS since_ns, to_ns,
            _clamp(coalesce(first_token_ns - buffered_ns + server_decode_ns, since_ns), since_ns, to_ns) AS decoded_ns
        FROM between_stalls JOIN _client_requests USING (request_no) WHERE first_token_ns IS NOT NULL
    ),
    pieces AS (
        FROM _winning_claims('_client_claims')
        UNION ALL SELECT request_no, start_ns, end_ns, 'stream', 'interference' FROM stalls
        UNION ALL SELECT request_no, since_ns, decoded_ns, 'stream', 'decode' FROM flowing
        UNION ALL SELECT request_no, decoded_ns, to_ns, 'stream', 'unexplained' FROM flowing
    )
SELECT
    request_no, stage, piece.start_ns::BIGINT AS start_ns, piece.end_ns::BIGINT AS end_ns,
    if(state IN ('max_seqs', 'running_step', 'unknown'), state, NULL) AS reason,
    if(reason IS NULL, state, 'queue') AS phase,
    CASE phase
        WHEN 'queue' THEN piece.start_ns >= queued_ns IS NOT TRUE
        WHEN 'decode' THEN request_no IN (SELECT request_no FROM stalls)
        ELSE phase = 'interference'
    END AS is_estimate
FROM pieces AS piece JOIN _client_requests USING (request_no) WHERE piece.end_ns > piece.start_ns;

INSERT INTO _ledger
SELECT request_no, stage, phase, sum(end_ns - start_ns), bool_or(is_estimate) FROM _client_pieces GROUP BY ALL;

INSERT INTO _queue_reasons
SELECT request_no, reason, sum(end_ns - start_ns) FROM _client_pieces WHERE phase = 'queue' GROUP BY ALL;

-- Which phases a client can see is known only now, so this connection gets its own copy of the model's table.
CREATE TEMP TABLE _phases AS
WITH booked AS (SELECT DISTINCT instance, phase FROM _client_pieces JOIN _client_requests USING (request_no))
SELECT
    instance, phase, position, is_seen OR is_booked IS TRUE AS is_seen,
    CASE
        WHEN is_booked AND phase = 'prefill' THEN ['prefill_wait', 'preempted', 'host']
        WHEN is_booked AND phase = 'decode' THEN ['interference', 'preempted', 'host']
        ELSE may_hide
    END AS may_hide
FROM _phases LEFT JOIN (SELECT *, true AS is_booked FROM booked) USING (instance, phase);

CREATE TEMP MACRO _client_waterfall(wanted_no) AS TABLE
SELECT phase, start_ns, end_ns, NULL::BIGINT AS step_no, is_estimate FROM _client_pieces WHERE request_no = wanted_no;
