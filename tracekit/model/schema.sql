-- What a source fills. It inserts BY NAME, and leaves null whatever it does not record. Times are since the epoch.
-- Steps with their members come only from our own span schema, and are read from the store's digest.

-- One row per request.
CREATE TABLE _source_requests (
    instance VARCHAR NOT NULL,
    trace_id VARCHAR NOT NULL,
    span_id VARCHAR NOT NULL,
    request_id VARCHAR NOT NULL,
    status VARCHAR NOT NULL,  -- ok, aborted, failed, refused or unfinished.
    start_ns BIGINT NOT NULL,
    end_ns BIGINT NOT NULL,
    finish_reason VARCHAR,
    model VARCHAR,
    input_tokens BIGINT,
    output_tokens BIGINT,
    cached_tokens BIGINT,

    -- Its stages, in order. Where there are steps, the last three are read from those instead.
    tokenized_ns BIGINT,
    queued_ns BIGINT,
    scheduled_ns BIGINT,
    first_token_ns BIGINT,
    last_token_ns BIGINT,
    tokenize_ns BIGINT,  -- A length.
    send_delay_ns BIGINT,  -- A length: how late a client sent it.
    stream_instance VARCHAR,  -- Only if it decoded elsewhere.
    is_queued_between_steps BOOLEAN DEFAULT false,  -- If so, it waited out the running step before `queued_ns`.
    mixes_steps BOOLEAN DEFAULT false,  -- Whether streams advance in the steps that run prompts.

    -- As in docs/spans.md.
    key BIGINT,
    remote_tokens BIGINT,
    miss_reason VARCHAR,
    lost_tokens BIGINT,
    diverged_at BIGINT,
    shares_with_key BIGINT,
    shared_tokens BIGINT,

    source VARCHAR  -- Filled in afterwards.
);

-- One row per time that a request could not run.
CREATE TABLE _source_waits (
    request_span_id VARCHAR,
    state VARCHAR,  -- queue, preempted, recompute or kv_transfer; beside stages, also host or unexplained.
    start_ns BIGINT,
    end_ns BIGINT,
    trace_id VARCHAR,  -- Null if the span id alone finds the request.
    instance VARCHAR,  -- Null means where the request decoded.
    span_id VARCHAR,  -- The wait's own, if it has one.
    step_id BIGINT,
    by_key BIGINT,
    discarded_tokens BIGINT,
    transfer_bytes BIGINT,
    transfer_wait_ns BIGINT,
    transfer_wait_reason VARCHAR,
    to_instance VARCHAR
);

-- One row per token. `follows` is false where tokens before it are missing.
CREATE TABLE _source_tokens (request_span_id VARCHAR, time_ns BIGINT, follows BOOLEAN, batch_id VARCHAR);

-- One row per request in a batch, for a source that knows batches but not their token counts.
CREATE TABLE _source_batch_members (
    request_span_id VARCHAR,
    instance VARCHAR,
    batch_id VARCHAR,
    kind VARCHAR,  -- prefill, decode or recompute.
    start_ns BIGINT,
    end_ns BIGINT,
    has_token BOOLEAN,
    step_id BIGINT,  -- These two only if it does know them.
    new_tokens BIGINT
);

-- The instances that write our own span schema. If their source has steps, those are in the digest.
CREATE TABLE _step_writers (instance VARCHAR, source VARCHAR);

-- Damage, which is reported as "3 <noun>s <description>". A null instance means the whole run.
CREATE TABLE _source_problems (instance VARCHAR, noun VARCHAR, description VARCHAR, number BIGINT);

-- What metrics or a log beside the spans say of an interval's waiting. A null instance means any.
CREATE TABLE _told_waits (
    instance VARCHAR, start_ns BIGINT, end_ns BIGINT, all_s DOUBLE, kv_s DOUBLE, held_s DOUBLE, preemptions DOUBLE
);

-- The settings that they give, as `whatif` names them.
CREATE TABLE _told_settings (instance VARCHAR, setting VARCHAR, value BIGINT);
