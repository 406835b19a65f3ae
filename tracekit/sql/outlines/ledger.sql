-- Books an outline's time, and blames prompts, from its moments and the overlaps.

CREATE TABLE _outline_states AS
WITH
    claims AS (
        SELECT request_no, list_position(['preempted', 'kv_transfer', 'recompute', 'queue'], state) AS rank, * EXCLUDE request_no
        FROM _outline_waits
        UNION ALL SELECT request_no, 5, 'running_step', start_ns, end_ns FROM _step_waits
        UNION ALL
        SELECT request_no, claim.*
        FROM _outlines, (VALUES
            (6, 'frontend', start_ns, queued_ns),
            (7, 'queue', queued_ns, scheduled_ns),
            (8, 'prefilling', scheduled_ns, first_token_ns),
            (9, 'streaming', first_token_ns, last_token_ns),
            (10, 'delivery', if(status = 'ok', last_token_ns, NULL), end_ns),
            (11, 'unexplained', start_ns, end_ns)
        ) AS claim(rank, state, from_ns, to_ns)
    ),
    placed AS (
        SELECT decided.*, if(stage = 'ttft', instance, stream_instance) AS instance
        FROM _winning_claims(claims) AS decided JOIN _outlines USING (request_no)
    )
SELECT
    row_number() OVER (ORDER BY request_no, start_ns) AS window_no,
    placed.*,
    end_ns - start_ns AS length_ns,
    offset_ns + start_ns AS busy_start_ns,
    offset_ns + end_ns AS busy_end_ns
FROM placed JOIN _offsets USING (instance);

-- The prompt work that each state met, its own excepted, by the sort of prompt.
CREATE TABLE _met_prompts AS
WITH
    measured AS (
        SELECT piece_no, request_no, busy_start_ns, busy_end_ns, length_ns, {'sort': sort, 'measure': measure} AS label, ns
        FROM _piece_shares, (VALUES ('prompt', share_ns), ('stall', stall_ns), ('whole', weight * length_ns)) AS m(measure, ns)
    ),
    amounts AS (SELECT label, busy_start_ns, busy_end_ns, sum(ns)::BIGINT AS ns FROM measured GROUP BY ALL),
    windows AS (FROM _outline_states WHERE state IN ('running_step', 'queue', 'prefilling', 'streaming')),
    own AS (
        SELECT window_no, label, sum(ns * (
            least(share.busy_end_ns, state.busy_end_ns) - greatest(share.busy_start_ns, state.busy_start_ns)
        ) / share.length_ns) AS own_ns
        FROM measured AS share JOIN windows AS state USING (request_no)
        WHERE share.busy_start_ns < state.busy_end_ns AND share.busy_end_ns > state.busy_start_ns
        GROUP BY ALL
    ),
    met AS (
        SELECT window_no, label.sort, label.measure, coalesce(own_ns, 0) AS own_ns, greatest(ns - coalesce(own_ns, 0), 0) AS others_ns
        FROM _accrued(windows, amounts) LEFT JOIN own USING (window_no, label) WHERE ns > 0
    )
SELECT
    window_no,
    sort,
    coalesce(sum(own_ns) FILTER (measure = 'prompt'), 0) AS own_ns,
    coalesce(sum(others_ns) FILTER (measure = 'prompt'), 0) AS prompt_ns,
    coalesce(sum(others_ns) FILTER (measure = 'stall'), 0) AS stall_ns,
    coalesce(sum(others_ns) FILTER (measure = 'whole'), 0) AS whole_ns
FROM met GROUP BY window_no, sort;

-- Overlap is only suspicion. A stream cannot have lost more than the time by which it was slower than its tokens need.
CREATE TABLE _outline_shares AS
WITH met AS (
    SELECT state.*, coalesce(sum(own_ns), 0) AS own_ns, coalesce(sum(prompt_ns), 0) AS prompt_ns
    FROM _outline_states AS state LEFT JOIN _met_prompts USING (window_no) GROUP BY ALL
)
SELECT
    met.* EXCLUDE own_ns,
    least(own_ns, length_ns)::BIGINT AS own_ns,
    if(state = 'streaming', least(1, greatest(
        sum(length_ns) OVER same - 0.8 * typical_step_ns * greatest(output_tokens - 1, 0), 0
    ) / greatest(sum(prompt_ns) OVER same, 1)), 1) AS confirmed,
    least(confirmed * prompt_ns, length_ns)::BIGINT AS lost_ns
FROM met JOIN _yardsticks USING (instance) JOIN (SELECT request_no, output_tokens FROM _outlines) USING (request_no)
WINDOW same AS (PARTITION BY request_no, state);

INSERT INTO _ledger
WITH entries AS (
    SELECT request_no, stage, entry.*
    FROM _outline_shares, (VALUES
        (
            CASE state WHEN 'prefilling' THEN 'prefill' WHEN 'streaming' THEN 'interference' WHEN 'running_step' THEN 'queue' ELSE state END,
            CASE state WHEN 'prefilling' THEN own_ns WHEN 'streaming' THEN lost_ns ELSE length_ns END
        ),
        ('prefill_wait', if(state = 'prefilling', length_ns - own_ns, 0)),
        ('decode', if(state = 'streaming', length_ns - lost_ns, 0))
    ) AS entry(phase, ns)
)
SELECT request_no, stage, phase, sum(ns), CASE
    WHEN phase IN ('frontend', 'queue') THEN any_value(step_wait_ns) > 0 IS TRUE
    ELSE phase IN ('prefill', 'prefill_wait', 'decode', 'interference')
END
FROM entries JOIN _requests USING (request_no)
WHERE ns > 0
GROUP BY request_no, stage, phase;

INSERT INTO _queue_reasons
SELECT request_no, if(state = 'queue', 'unknown', state), sum(length_ns)
FROM _outline_states WHERE state IN ('queue', 'running_step') GROUP BY ALL;

CREATE VIEW _piece_victims AS
SELECT
    piece_no, share.request_no AS culprit_no, victim.request_no AS victim_no, state, stretch_ns,
    (confirmed * share_ns * (
        least(share.busy_end_ns, victim.busy_end_ns) - greatest(share.busy_start_ns, victim.busy_start_ns)
    ) / share.length_ns)::BIGINT AS ns
FROM _piece_shares AS share
JOIN (FROM _outline_shares WHERE state IN ('streaming', 'queue', 'running_step')) AS victim
    ON share.busy_start_ns < victim.busy_end_ns AND share.busy_end_ns > victim.busy_start_ns
-- Less than that is the rounding of times that were written in seconds.
WHERE culprit_no != victim_no AND ns > 10000;

CREATE OR REPLACE VIEW _stalls AS
SELECT NULL::BIGINT AS step_no, culprit_no, victim_no, sum(ns)::BIGINT AS ns
FROM _piece_victims WHERE state = 'streaming' GROUP BY ALL;

INSERT INTO _blame
SELECT
    culprit_no,
    coalesce(sum(ns) FILTER (state = 'streaming'), 0),
    coalesce(sum(ns) FILTER (state != 'streaming'), 0),
    coalesce(max(least(ns, stretch_ns)) FILTER (state = 'streaming'), 0),
    true
FROM _piece_victims GROUP BY culprit_no;

UPDATE _requests SET longest_stall_ns = stall.ns
FROM (SELECT victim_no, max(least(ns, stretch_ns)) AS ns FROM _piece_victims WHERE state = 'streaming' GROUP BY ALL) AS stall
WHERE request_no = victim_no;

-- Within a piece, the prompt's part is drawn first.
CREATE OR REPLACE MACRO waterfall(wanted_no) AS TABLE
WITH
    states AS (FROM _outline_shares JOIN _offsets USING (instance) WHERE request_no = wanted_no),
    marked AS (
        SELECT
            window_no,
            greatest(share.busy_start_ns, states.busy_start_ns) AS from_ns,
            least(share.busy_end_ns, states.busy_end_ns) AS to_ns,
            sum(share_ns * confirmed / share.length_ns) AS share
        FROM states JOIN _piece_shares AS share
            ON share.busy_start_ns < states.busy_end_ns AND share.busy_end_ns > states.busy_start_ns
        WHERE state = 'streaming' AND share.request_no != wanted_no OR state = 'prefilling' AND share.request_no = wanted_no
        GROUP BY ALL
    ),
    edges AS (
        SELECT window_no, from_ns AS at_ns, true AS is_prompt FROM marked WHERE floor(share * (to_ns - from_ns)) > 0
        UNION ALL SELECT window_no, from_ns + floor(least(share, 1) * (to_ns - from_ns))::BIGINT, false FROM marked
        UNION ALL SELECT window_no, busy_start_ns, false FROM states
    ),
    segments AS (
        SELECT
            CASE state
                WHEN 'prefilling' THEN if(is_prompt, 'prefill', 'prefill_wait')
                WHEN 'streaming' THEN if(is_prompt, 'interference', 'decode')
                WHEN 'running_step' THEN 'queue'
                ELSE state
            END AS phase,
            (at_ns - offset_ns)::BIGINT AS from_ns,
            (lead(at_ns, 1, busy_end_ns) OVER (PARTITION BY window_no ORDER BY at_ns, is_prompt) - offset_ns)::BIGINT AS to_ns,
            state IN ('prefilling', 'streaming', 'running_step') AS is_estimate
        FROM edges JOIN states USING (window_no)
    )
SELECT phase, from_ns AS start_ns, to_ns AS end_ns, NULL::BIGINT AS step_no, is_estimate FROM segments WHERE to_ns > from_ns;
