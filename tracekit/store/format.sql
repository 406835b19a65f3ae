-- Store format 1. It holds spans as they came, so that a better analysis never needs a migration.
-- The schema `digest` beside these tables is only a cache: see digest/.

CREATE TABLE store.store_format AS SELECT 1 AS version;

CREATE TABLE store.resources (
    resource_id UBIGINT NOT NULL,
    attributes MAP(VARCHAR, JSON) NOT NULL
);

-- Ids are in lower-case hex.
CREATE TABLE store.spans (
    trace_id VARCHAR NOT NULL,
    span_id VARCHAR NOT NULL,
    parent_span_id VARCHAR,
    resource_id UBIGINT NOT NULL,
    scope VARCHAR,
    name VARCHAR NOT NULL,
    kind INTEGER,
    start_ns BIGINT NOT NULL,
    end_ns BIGINT NOT NULL,
    attributes MAP(VARCHAR, JSON) NOT NULL,
    events STRUCT(time_ns BIGINT, name VARCHAR, attributes MAP(VARCHAR, JSON))[],
    links STRUCT(trace_id VARCHAR, span_id VARCHAR, attributes MAP(VARCHAR, JSON))[],
    status_code INTEGER,
    status_message VARCHAR
);

-- Damage that did not stop a file from loading, and the resources whose spans it may have cost.
CREATE TABLE store.file_problems (
    path VARCHAR NOT NULL,
    resource_ids UBIGINT[] NOT NULL,
    problem VARCHAR NOT NULL
);
