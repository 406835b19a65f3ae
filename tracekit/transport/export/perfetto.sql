-- A run as events of the Trace Event Format, which Perfetto and chrome://tracing open.
-- Each engine is two processes: its own timeline, and its requests with a lane each.

-- Whole microseconds. Rounding both ends down keeps every slice inside its parent.
CREATE OR REPLACE TEMP MACRO _us(at_ns) AS (at_ns - (SELECT least(origin_ns, (SELECT min(start_ns) FROM _steps), (SELECT min(start_ns) FROM _pauses)) FROM _origin)) // 1000;

CREATE OR REPLACE TEMP VIEW _perfetto_events AS
WITH
    processes AS (SELECT instance, 2 * row_number() OVER (ORDER BY instance) AS pid FROM _instances),
    lanes AS (
        -- Thread ids are clear of the process ids, which would otherwise be taken for main threads.
        SELECT *, request_no + 10 * (SELECT max(pid) FROM processes) AS tid FROM _requests JOIN processes USING (instance)
    ),
    booked AS (
        SELECT request_no, json_group_object(phase, ns / 1e6) AS ledger_ms
        FROM (SELECT request_no, phase, sum(ns) AS ns FROM _ledger GROUP BY ALL) GROUP BY request_no
    ),
    slices AS (
        SELECT pid, tid, 0 AS depth, request_id AS name, start_ns, end_ns, to_json({
            'status': status, 'input_tokens': input_tokens, 'output_tokens': output_tokens,
            'ttft_ms': ttft_ns / 1e6, 'ledger_ms': ledger_ms, 'span_id': span_id
        }) AS args
        FROM lanes LEFT JOIN booked USING (request_no)
        UNION ALL
        SELECT pid, tid, 1, state, state.start_ns, state.end_ns, '{}'
        FROM _states AS state JOIN lanes USING (request_no)
        UNION ALL
        SELECT
            pid, tid, 2,
            if(kind = 'decode' AND prompt_seqs > 0, 'decode, beside a prompt', kind),
            greatest(step.start_ns, state.start_ns), least(step.end_ns, state.end_ns),
            to_json({'step': step_id, 'new_tokens': new_tokens, 'prompt_tokens_in_step': prompt_tokens})
        FROM _members JOIN _steps AS step USING (step_no) JOIN _states AS state USING (request_no)
        JOIN lanes USING (request_no)
        WHERE step.start_ns < state.end_ns AND step.end_ns > state.start_ns
        UNION ALL
        SELECT
            pid - 1, 3 * pid + (SELECT max(pid) FROM processes), 0,
            CASE WHEN prompt_seqs = 0 THEN 'decode' WHEN decode_seqs = 0 THEN 'prefill' ELSE 'mixed' END,
            start_ns, end_ns,
            to_json({'step': step_id, 'decodes': decode_seqs, 'prompt_tokens': prompt_tokens, 'wait_reason': wait_reason})
        FROM _steps JOIN processes USING (instance)
        UNION ALL
        SELECT
            pid - 1, 3 * pid + 1 + (SELECT max(pid) FROM processes), 0, reason,
            piece.start_ns, piece.start_ns + length_ns, '{}'
        FROM _timeline AS piece JOIN processes USING (instance)
        ASOF JOIN _pauses AS pause ON piece.instance = pause.instance AND piece.start_ns >= pause.start_ns
        WHERE piece = 'pause'
    ),
    names AS (
        SELECT 'process_name' AS kind, pid - 1 AS pid, 0 AS tid, 'Engine ' || instance AS name FROM processes
        UNION ALL SELECT 'process_name', pid, 0, 'Requests of ' || instance FROM processes
        UNION ALL SELECT 'thread_name', pid - 1, 3 * pid + max(pid) OVER (), 'steps' FROM processes
        UNION ALL SELECT 'thread_name', pid - 1, 3 * pid + 1 + max(pid) OVER (), 'pauses' FROM processes
        UNION ALL SELECT 'thread_name', pid, tid, request_id FROM lanes
    ),
    events AS (
        SELECT -1 AS ts, 0 AS depth, 0 AS at_ns,
            to_json({'ph': 'M', 'name': kind, 'pid': pid, 'tid': tid, 'args': {'name': name}}) AS event
        FROM names
        UNION ALL
        SELECT _us(start_ns), depth, start_ns, to_json({
            'ph': 'X', 'name': name, 'pid': pid, 'tid': tid,
            'ts': _us(start_ns), 'dur': _us(end_ns) - _us(start_ns), 'args': args::JSON
        })
        FROM slices WHERE depth = 0 OR _us(end_ns) > _us(start_ns)
        UNION ALL
        SELECT _us(start_ns), 0, start_ns, to_json({
            'ph': 'C', 'name': counter.name, 'pid': pid - 1, 'tid': 0, 'ts': _us(start_ns), 'args': {'count': counter.value}
        })
        FROM _steps JOIN processes USING (instance),
            (VALUES ('KV blocks used', kv_blocks_used), ('waiting', num_waiting)) AS counter(name, value)
        WHERE counter.value IS NOT NULL
        UNION ALL
        -- In a lane without states, no step stands for a token.
        SELECT _us(time_ns), 3, time_ns,
            to_json({'ph': 'i', 's': 't', 'name': 'token', 'pid': pid, 'tid': tid, 'ts': _us(time_ns)})
        FROM _tokens JOIN lanes USING (request_no) WHERE step_no IS NULL OR method != 'steps'
    )
SELECT event::VARCHAR AS event FROM events ORDER BY ts, depth, at_ns;
