-- For instances without steps: takes from the delays already found what a slow instance, a slow spell or a hold explains.

CREATE TEMP TABLE _slowed_streams AS
SELECT
    request_no, stream_instance AS instance, first_token_ns AS start_ns, last_token_ns AS end_ns,
    1 - 1 / coalesce(slowdown, 1) AS period_share,
    (1 - period_share) * (1 - 1 / greatest(if(is_slow, decode_ratio, 1), 1)) AS instance_share
FROM _overlap_requests LEFT JOIN _stream_slowdowns USING (request_no)
LEFT JOIN _peer_paces AS pace ON pace.instance = stream_instance
WHERE period_share + instance_share > 0 AND last_token_ns > first_token_ns;

-- Each request's queue time that goes to another delay, as a share.
CREATE TEMP TABLE _moved_waits AS
WITH
    slow_instances AS (
        SELECT instance, min(start_ns) AS start_ns, max(end_ns) AS end_ns, (1000 * max(instance_share))::INT AS weight
        FROM _slowed_streams GROUP BY instance HAVING weight > 0
    ),
    slow_periods AS (
        SELECT instance, start_ns, end_ns, (1000 - 1000 / ratio)::INT AS weight
        FROM _slow_spells SEMI JOIN _offsets USING (instance)
    ),
    -- Whoever starts at once, far below the most that ever ran, shows that there was room.
    let_in AS (
        SELECT instance, waiting_ns, count(*) OVER (PARTITION BY instance ORDER BY waiting_ns) AS so_far
        FROM (
            FROM _admissions JOIN _company USING (request_no) JOIN _typical_steps USING (instance)
            SEMI JOIN _offsets USING (instance)
            QUALIFY _is_roomy(open - waiting, max(open - waiting) OVER (PARTITION BY instance))
                AND admitted_ns - waiting_ns <= _ordinary_wait_ns(typical_step_ns)
        )
    ),
    overtaken AS (
        SELECT request_no, (last.waiting_ns - held.waiting_ns) / (admitted_ns - held.waiting_ns) AS share
        FROM _admissions AS held
        ASOF JOIN let_in AS last ON last.instance = held.instance AND held.admitted_ns > last.waiting_ns
        ASOF LEFT JOIN let_in AS first ON first.instance = held.instance AND held.waiting_ns >= first.waiting_ns
        JOIN _typical_steps AS typical ON typical.instance = held.instance
        WHERE _is_overtaken(last.so_far - coalesce(first.so_far, 0), admitted_ns - held.waiting_ns, typical_step_ns)
    ),
    claims AS (
        SELECT request_no, 'slow_instance' AS delay, weighted_ns / 1000 / wait_ns AS share
        FROM _waste_waited_out('slow_instances')
        UNION ALL SELECT request_no, 'slow_period', weighted_ns / 1000 / wait_ns FROM _waste_waited_out('slow_periods')
        UNION ALL SELECT request_no, 'held_back', share FROM overtaken
    )
SELECT request_no, delay, share / greatest(sum(share) OVER (PARTITION BY request_no), 1) AS share
FROM claims WHERE isfinite(share) AND share > 0;

INSERT INTO _delays
SELECT request_no, stage, moved.delay, NULL, floor(excess_ns * share), 0
FROM _delays JOIN _moved_waits AS moved USING (request_no) WHERE _delays.delay = 'queue';

UPDATE _delays SET excess_ns = floor(excess_ns * greatest(1 - share, 0))
FROM (SELECT request_no, sum(share) AS share FROM _moved_waits GROUP BY request_no) AS moved
WHERE _delays.request_no = moved.request_no AND delay = 'queue';

UPDATE _delays
SET excess_ns = floor(excess_ns * (1 - period_share - instance_share)),
ordinary_ns = floor(ordinary_ns * (1 - period_share - instance_share))
FROM _slowed_streams AS slowed WHERE _delays.request_no = slowed.request_no AND stage = 'stream';

INSERT INTO _delays
SELECT request_no, 'stream', delay, NULL, floor((end_ns - start_ns) * share), 0
FROM _slowed_streams, (VALUES ('slow_period', period_share), ('slow_instance', instance_share)) AS part(delay, share)
WHERE share > 0;

-- In pieces, since a stream is matched with the strikes that end during it.
INSERT INTO _strikes
SELECT instance, 'slow_period', start_ns + piece * length_ns, start_ns + (piece + 1) * length_ns, length_ns, true
FROM (SELECT *, unnest(range(steps)) AS piece, (end_ns - start_ns) // steps AS length_ns FROM _slow_spells)
SEMI JOIN _offsets USING (instance);
