-- Summaries of the selection: latency percentiles, cohorts, load at arrival, and the roofline.

CREATE TEMP MACRO _percentiles(x) AS CASE WHEN count(x) > 0 THEN {
    'p50': quantile_cont(x, 0.5), 'p90': quantile_cont(x, 0.9), 'p99': quantile_cont(x, 0.99)
} END;

CREATE TEMP VIEW _itl AS
WITH gaps AS (SELECT 0 AS part, gap_ns, number FROM _gaps)
SELECT _in_ms(p50_ns, p90_ns, p99_ns) AS itl_ms FROM _gap_percentiles('gaps');

-- A request that gave up has no end-to-end time: counting it would flatter an overload.
CREATE VIEW IF NOT EXISTS metrics AS
SELECT
    count(*) AS requests,
    if(count(output_tokens) = count(*), sum(output_tokens), NULL) * 1e9 / any_value(served_ns)
        AS output_tokens_per_s,
    _percentiles(ttft_ns / 1e6) AS ttft_ms,
    (FROM _itl) AS itl_ms,
    _percentiles(tpot_ns / 1e6) AS tpot_ms,
    _percentiles(worst_gap_ns / 1e6) AS worst_gap_ms,
    _percentiles(if(status = 'ok', e2e_ns / 1e6, NULL)) AS e2e_ms,
    any_value(served_ns) / 1e9 AS period_s,
    any_value(idle_ns) / 1e9 AS idle_s
FROM requests, _period;

-- The least length in a band. Bands are 0, 1-3, 4-15, 16-63 and so on.
CREATE TEMP MACRO band(tokens) AS CASE WHEN tokens >= 1 THEN 1::BIGINT << (floor(log2(tokens))::INT // 2 * 2) ELSE 0 END;

CREATE VIEW IF NOT EXISTS cohorts AS
SELECT
    band(input_tokens) AS input_from,
    greatest(4 * input_from - 1, 0) AS input_to,
    band(output_tokens) AS output_from,
    greatest(4 * output_from - 1, 0) AS output_to,
    count(*) AS requests,
    median(ttft_ns / 1e6) AS ttft_p50_ms,
    quantile_cont(ttft_ns / 1e6, 0.99) AS ttft_p99_ms,
    median(tpot_ns / 1e6) AS tpot_p50_ms,
    max(worst_gap_ns / 1e6) AS worst_gap_ms,
    median(e2e_ns / 1e6) FILTER (status = 'ok') AS e2e_p50_ms
FROM requests
WHERE input_tokens IS NOT NULL AND output_tokens IS NOT NULL
GROUP BY input_from, output_from
ORDER BY input_from, output_from;

CREATE TEMP VIEW _open_at_arrival AS
WITH events AS (
    SELECT request_no, instance, unnest([start_ns, end_ns]) AS at_ns, unnest([1, -1]) AS change FROM _requests
)
SELECT request_no, sum(change) OVER (PARTITION BY instance ORDER BY at_ns, request_no, change DESC) - 1 AS others_open
FROM events
QUALIFY change = 1;

-- The lowest and highest thirds by company at arrival. A request that would be in both is in neither.
CREATE VIEW IF NOT EXISTS arrival_load AS
WITH
    selected AS (FROM _open_at_arrival SEMI JOIN _selected USING (request_no)),
    thirds AS (
        SELECT
            *,
            others_open <= (SELECT quantile_disc(others_open, 1 / 3) FROM selected) AS is_low,
            others_open >= (SELECT quantile_disc(others_open, 2 / 3) FROM selected) AS is_high
        FROM selected
    )
SELECT
    request_no,
    others_open::BIGINT AS others_open,
    CASE WHEN is_low AND NOT is_high THEN 'quiet' WHEN is_high AND NOT is_low THEN 'loaded' END AS load
FROM thirds;

-- The least arithmetic and memory traffic that a step's work needs, over the time it was measured to take.
CREATE VIEW IF NOT EXISTS roofline AS
WITH
    rates AS (
        SELECT
            step_no,
            CASE WHEN prompt_seqs = 0 THEN 'decode' WHEN decode_seqs = 0 THEN 'prefill' ELSE 'mixed' END AS kind,
            1e9 / busy_ns * (
                2.0 * coalesce(layer_parameters, parameters) * (decode_tokens + prompt_tokens)
                + 2.0 * coalesce(head_parameters, 0) * sampled_tokens
                + 4.0 * coalesce(attention_width, 0) * all_pairs
            ) AS flops,
            1e9 / busy_ns * (weight_bytes + kv_bytes_per_token * kv_tokens) AS bytes_per_s,
            flops / nullif(peak_flops, 0) AS compute_share,
            bytes_per_s / nullif(peak_bytes_per_s, 0) AS bandwidth_share
        FROM _steps JOIN _instances USING (instance)
        WHERE _is_selected(instance, start_ns) AND busy_ns > 0 AND decode_seqs + prompt_seqs > 0
    )
SELECT *, if(compute_share > bandwidth_share, 'compute', 'bandwidth') AS nearer_roof
FROM rates
WHERE compute_share IS NOT NULL AND bandwidth_share IS NOT NULL;
