-- Charges each prompt's share of a piece to those who were streaming or waiting then, as far as their pace confirms it.

CREATE TEMP VIEW _listening_states AS FROM _overlap_shares WHERE state IN ('streaming', 'queue', 'running_step');

CREATE TEMP MACRO _overlap_harm(victims, since_ns, until_ns) AS TABLE
WITH
    shares AS (
        FROM _piece_shares JOIN _offsets USING (instance)
        WHERE busy_end_ns > offset_ns + since_ns AND busy_start_ns < offset_ns + until_ns
    ),
    windows AS (SELECT DISTINCT piece_no AS window_no, busy_start_ns, busy_end_ns FROM shares),
    listeners AS (
        SELECT request_no, state = 'streaming' AS label, busy_start_ns, busy_end_ns, confirmed AS weight
        FROM _listening_states SEMI JOIN query_table(victims) AS victim USING (request_no)
    ),
    itself AS (
        SELECT request_no, piece_no, label, sum(own.weight * _overlap_ns(
            share.busy_start_ns, share.busy_end_ns, own.busy_start_ns, own.busy_end_ns
        )) AS own_ns
        FROM shares AS share JOIN listeners AS own USING (request_no)
        GROUP BY ALL
    ),
    costs AS (
        SELECT request_no, label, share_ns * (ns - coalesce(own_ns, 0)) / length_ns AS cost_ns
        FROM shares JOIN _audience('windows', 'listeners') ON window_no = piece_no
        LEFT JOIN itself USING (request_no, piece_no, label)
        WHERE cost_ns > _rounding_ns() AND share_ns > _rounding_ns()
    )
SELECT
    request_no,
    coalesce(sum(cost_ns) FILTER (label), 0)::BIGINT AS interference_ns,
    coalesce(sum(cost_ns) FILTER (NOT label), 0)::BIGINT AS queue_delay_ns,
    true AS is_estimate
FROM costs
GROUP BY request_no;

CREATE TEMP VIEW _overlap_stalls AS
WITH pairs AS (
    SELECT share.request_no AS culprit_no, victim.request_no AS victim_no, (confirmed * share_ns * _overlap_ns(
        share.busy_start_ns, share.busy_end_ns, victim.busy_start_ns, victim.busy_end_ns
    ) / share.length_ns)::BIGINT AS ns
    FROM _piece_shares AS share
    JOIN (FROM _overlap_shares WHERE state = 'streaming') AS victim
        ON share.busy_start_ns < victim.busy_end_ns AND share.busy_end_ns > victim.busy_start_ns
)
SELECT NULL::BIGINT AS step_no, culprit_no, victim_no, sum(ns)::BIGINT AS ns
FROM pairs WHERE culprit_no != victim_no AND ns > _rounding_ns() GROUP BY ALL;

CREATE TEMP VIEW _overlap_blame AS
WITH
    streams AS (FROM _overlap_shares WHERE state = 'streaming' AND lost_ns > _rounding_ns()),
    shares AS (FROM _piece_shares WHERE share_ns > _rounding_ns()),
    prompts AS (
        SELECT request_no, min(busy_start_ns) AS busy_start_ns, max(busy_end_ns) AS busy_end_ns FROM shares
        GROUP BY request_no, prompt_no
    ),
    -- The worst stall is that of the stream most confirmed. To find it without pairing, each stream is covered by two
    -- blocks whose length is a power of two. Of one length, the blocks that hold a moment start within that length before it.
    sized AS (SELECT *, floor(log2(length_ns))::INT AS power, power::HUGEINT << 100 AS shelf FROM streams),
    blocks AS (
        SELECT shelf + unnest([busy_start_ns, busy_end_ns - (1::HUGEINT << power)]) AS position, confirmed AS value FROM sized
    ),
    searches AS (
        SELECT piece_no AS range_no, shelf + middle_ns - (1::HUGEINT << power) + 1 AS first_at, shelf + middle_ns AS last_at
        FROM (SELECT DISTINCT piece_no, (busy_start_ns + busy_end_ns) // 2 AS middle_ns FROM shares),
            (SELECT DISTINCT power, shelf FROM sized)
    ),
    worst AS (
        SELECT request_no, max(least(most * share_ns, freeze_ns))::BIGINT AS stall_ns
        FROM shares JOIN _range_max('searches', 'blocks') ON range_no = piece_no
        WHERE most * share_ns > _rounding_ns()
        GROUP BY request_no
    )
SELECT harm.*, coalesce(stall_ns, 0) AS worst_stall_ns, if(interference_ns > 0, victims, 0) AS victims
FROM _overlap_harm('_requests', 0, 9223372036854775807) AS harm
LEFT JOIN worst USING (request_no)
LEFT JOIN _count_overlapping('prompts', 'streams') USING (request_no);

UPDATE _requests SET longest_stall_ns = stall.ns
FROM (
    WITH
        streams AS (
            SELECT window_no AS range_no, busy_start_ns AS first_at, busy_end_ns - 1 AS last_at
            FROM _overlap_shares WHERE state = 'streaming'
        ),
        shares AS (SELECT busy_start_ns AS position, share_ns AS value FROM _piece_shares)
    SELECT request_no, max(least(confirmed * most, chunk_ns)) AS ns
    FROM _range_max('streams', 'shares') JOIN _overlap_shares ON window_no = range_no LEFT JOIN _chunking USING (instance)
    WHERE confirmed * most > _rounding_ns()
    GROUP BY request_no
) AS stall
WHERE _requests.request_no = stall.request_no;
