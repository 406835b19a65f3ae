-- What the methods fill for a diagnosis.

-- What a request waited for, as delays.py names it. Its own work is what remains. `reason` is the queue's.
-- `ordinary_ns` is what any healthy engine would have cost it.
CREATE TEMP TABLE _delays (
    request_no BIGINT, stage VARCHAR, delay VARCHAR, reason VARCHAR, excess_ns BIGINT, ordinary_ns BIGINT
);

-- Only the method for steps fills these three: see steps/costs.sql.
CREATE TEMP TABLE _step_parts (
    step_no BIGINT, overhead_ns BIGINT, surprise_ns BIGINT, work_ns BIGINT, recompute_ns BIGINT, avoidable_ns BIGINT,
    fresh_ns BIGINT, stall_ns BIGINT, cuts_prompt BOOLEAN, has_outsized_prompt BOOLEAN, skips_streams BOOLEAN,
    is_starved BOOLEAN, slow_period_ns BIGINT, slow_instance_ns BIGINT, cliff_ns BIGINT, rejected_ns BIGINT
);

CREATE TEMP TABLE _prompt_costs (
    step_no BIGINT, request_no BIGINT, kind VARCHAR, new_tokens BIGINT, is_cut_short BOOLEAN, is_outsized BOOLEAN,
    recompute_ns BIGINT, avoidable_ns BIGINT, fresh_ns BIGINT
);

-- Likewise: see steps/delays.sql.
CREATE TEMP TABLE _idle_holds (request_no BIGINT, stage VARCHAR, reason VARCHAR, ns BIGINT);

-- Prompt tokens that the cache could have supplied. `reason` is the request's `miss_reason`, or `routing`.
CREATE TEMP TABLE _misses (request_no BIGINT, reason VARCHAR, tokens BIGINT);

-- These three stay empty in a run with one instance. See fleet/ and model/peers.py.
CREATE TEMP TABLE _held_elsewhere (request_no BIGINT, tokens BIGINT);
CREATE TEMP TABLE _balance (
    request_no BIGINT, own_open BIGINT, fair_open DOUBLE, peer_open DOUBLE, open_excess DOUBLE, routed_excess DOUBLE
);
CREATE TEMP TABLE _peer_paces (
    instance VARCHAR, decode_ratio DOUBLE, prompt_ratio DOUBLE, is_lower_bound BOOLEAN, is_slow BOOLEAN,
    may_be_unlike BOOLEAN, peers VARCHAR[]
);

-- Requests that say what their prompt shares with others, in a way that holds across instances.
CREATE TEMP VIEW _marked AS
SELECT request_no, true AS has_marks FROM _digest_requests JOIN _all_requests USING (trace_id, span_id, key) WHERE prefix_hashes IS NOT NULL
UNION SELECT request_no, true FROM _own_labels WHERE attribute = 'gen_ai.conversation.id';

-- When a delay struck running streams, where that is known more closely than by when those streams ran.
CREATE TEMP TABLE _strikes (instance VARCHAR, delay VARCHAR, start_ns BIGINT, end_ns BIGINT, ns BIGINT, is_excess BOOLEAN);

CREATE TEMP VIEW _step_costs AS FROM _steps JOIN _step_parts USING (step_no);
CREATE TEMP VIEW _met_costs AS FROM _met_steps JOIN _step_parts USING (step_no);

CREATE TEMP VIEW _recomputed_tokens AS
SELECT coalesce(sum(new_tokens), 0) FROM _prompt_costs SEMI JOIN _met_steps USING (step_no) WHERE kind = 'recompute';
