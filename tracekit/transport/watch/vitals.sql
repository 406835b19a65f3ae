-- What each replica measured in each tick, from `_screened`: spans with their `replica`, `tick_ns` and `is_request`.
-- Nothing here needs a step's members, which are most of what a diagnosis costs.

WITH spans AS (
    SELECT DISTINCT ON (trace_id, span_id, name)
        replica, tick_ns, name, is_request, end_ns,
        end_ns - start_ns AS ns,
        if(name = 'engine_step', ns, NULL) AS step_ns,
        if(name = 'engine_step', _int(attributes, 'tracekit.step.num_waiting'), NULL) AS waiting,
        if(is_request, coalesce(
            _int(attributes, 'gen_ai.usage.output_tokens'), _int(attributes, 'gen_ai.usage.completion_tokens')
        ), NULL) AS tokens,
        if(is_request, coalesce(
            1e9 * _real(attributes, 'gen_ai.latency.time_to_first_token'),
            _real(attributes, 'tracekit.client.first_token_offset_ns'),
            _ints(attributes, 'tracekit.client.token_offsets_ns')[1]
        ), NULL) AS ttft_ns,
        is_request AND (status_code = 2 OR _text(attributes, 'tracekit.request.status') != 'ok') AS is_lost
    FROM _screened
)
SELECT
    replica,
    tick_ns,
    count(*) FILTER (is_request) AS requests,
    count(*) FILTER (name = 'request_arrived') AS arrivals,
    avg(ns) FILTER (is_request) AS request_ns,
    median(step_ns) AS step_ns,
    avg(step_ns) AS mean_step_ns,
    max(step_ns) AS longest_step_ns,
    avg(waiting) AS waiting,
    -- These two are all that shows of an engine which takes requests and runs no step.
    if(count(step_ns) = 0, arrivals, 0) AS stranded,
    count(*) FILTER (is_lost) AS lost,
    count(*) FILTER (name = 'preempted') AS preemptions,
    coalesce(sum(ns) FILTER (name = 'host_pause'), 0) AS pause_ns,
    median(coalesce(ttft_ns, if(name = 'queue', ns, NULL))) AS wait_ns,
    median((ns - coalesce(ttft_ns, 0)) / tokens) FILTER (tokens > 0) AS token_ns
FROM spans
GROUP BY replica, tick_ns
