-- What each request shared with one that another instance had finished, beyond what its own cache supplied.

INSERT INTO _held_elsewhere
WITH
    requests AS (
        SELECT
            request_no, instance, start_ns, end_ns, input_tokens, described.model,
            coalesce(cached_tokens, 0) + coalesce(remote_tokens, 0) AS cached,
            max(end_ns) OVER (PARTITION BY instance) AS instance_end_ns,
            num_blocks * block_size AS pool_tokens,
            sum(input_tokens - coalesce(cached_tokens, 0) + coalesce(output_tokens, 0))
                OVER (PARTITION BY instance ORDER BY end_ns) AS tokens_so_far
        FROM _all_requests JOIN _instances AS described USING (instance)
        WHERE key IS NOT NULL AND status != 'refused' AND prefix_caching IS NOT FALSE AND role IS DISTINCT FROM 'decode'
    ),
    hashed AS (
        SELECT request_no, unnest(prefix_lengths) AS length, unnest(prefix_hashes) AS hash,
            list_max(prefix_lengths) AS longest
        FROM _digest_requests JOIN _all_requests USING (trace_id, span_id, key) SEMI JOIN requests USING (request_no)
    ),
    -- Without hashes, a turn of a conversation is taken to begin with the whole prompt of the turn before it.
    marks AS (
        SELECT request_no, hash(length, hash) AS mark, length, length = longest AS is_last FROM hashed
        UNION ALL
        SELECT request_no, hash(value), NULL, true FROM _own_labels ANTI JOIN hashed USING (request_no)
        WHERE attribute = 'gen_ai.conversation.id'
    ),
    marked AS (FROM marks JOIN requests USING (request_no)),
    matches AS (
        SELECT
            own.request_no, own.start_ns, own.cached, holder.instance, holder.tokens_so_far, holder.pool_tokens,
            coalesce(own.length, holder.input_tokens) AS length,
            -- Hashes are far apart. If all of a prompt's match, the rest of it most likely does too.
            least(if(holder.is_last, holder.input_tokens, own.length), own.input_tokens - 1) AS shared_tokens
        FROM (FROM marked SEMI JOIN _context USING (request_no)) AS own
        ASOF JOIN marked AS holder ON own.mark = holder.mark AND own.start_ns >= holder.end_ns
        WHERE holder.instance != own.instance AND holder.model IS NOT DISTINCT FROM own.model
            AND holder.instance_end_ns > own.start_ns
                AND holder.input_tokens <= if(own.length IS NULL, own.input_tokens, 1e18)
    )
SELECT match.request_no, max(shared_tokens - match.cached) AS tokens
FROM matches AS match ASOF JOIN requests AS since ON since.instance = match.instance AND match.start_ns >= since.end_ns
-- An instance that has since filled its whole pool again has most likely evicted it.
WHERE length > match.cached AND since.tokens_so_far - match.tokens_so_far <= coalesce(match.pool_tokens, 1e18)
GROUP BY match.request_no HAVING tokens > 0;
