"""A run that has `client_request` spans and no others. Each has its tokens, and any timings that the server sent."""

from tracekit.model.abilities import Ability
from tracekit.sources.source import Source

_SQL = """
-- The server's word is taken only where it fits in what the client saw.
CREATE MACRO _server_ns(attributes, stage, first_ns, e2e_ns) AS CASE
    WHEN first_ns BETWEEN 0 AND e2e_ns
        AND _int(attributes, 'tracekit.client.server_' || stage || '_ns') BETWEEN 0 AND e2e_ns
    THEN _int(attributes, 'tracekit.client.server_' || stage || '_ns')
END;

CREATE VIEW _client_spans AS
SELECT
    *,
    greatest(end_ns - start_ns, 0) AS e2e_ns,
    list_sort([ns FOR ns IN _ints(attributes, 'tracekit.client.token_offsets_ns') IF ns BETWEEN 0 AND e2e_ns])
        AS offsets_ns,
    coalesce(offsets_ns[1], _int(attributes, 'tracekit.client.first_token_offset_ns')) AS first_ns,
    coalesce(offsets_ns[-1], _int(attributes, 'tracekit.client.last_token_offset_ns')) AS last_ns,
    coalesce(_int(attributes, 'gen_ai.usage.output_tokens'), len(offsets_ns)) AS output_tokens,
    least(greatest(coalesce(_int(attributes, 'tracekit.client.send_delay_ns'), 0), 0), first_ns, e2e_ns) AS delay_ns,
    _server_ns(attributes, 'queue', first_ns, e2e_ns) AS queue_ns,
    _server_ns(attributes, 'prefill', first_ns, e2e_ns) AS prefill_ns,
    _server_ns(attributes, 'decode', first_ns, e2e_ns) AS decode_ns,
    -- If the tokens took far longer to make than to arrive, the first of them was held back on the way.
    CASE
        WHEN output_tokens >= 4 AND last_ns BETWEEN first_ns AND first_ns + decode_ns // 2
        THEN least(decode_ns - (last_ns - first_ns), first_ns - delay_ns)
        ELSE 0
    END AS buffered_ns,
    CASE WHEN prefill_ns IS NOT NULL THEN greatest(first_ns - buffered_ns - prefill_ns, delay_ns) END AS scheduled_ns
FROM _spans
WHERE name = 'client_request';

CREATE TABLE _client_timings AS
SELECT
    span_id, decode_ns AS server_decode_ns, buffered_ns,
    coalesce(_text(attributes, 'tracekit.client.send_time'), 'recorded') AS sending
FROM _client_spans QUALIFY row_number() OVER (PARTITION BY span_id ORDER BY start_ns) = 1;

INSERT INTO _source_requests BY NAME
SELECT
    instance,
    trace_id,
    span_id,
    _client_request_id(attributes, span_id) AS request_id,
    _client_status(attributes, status_code) AS status,
    _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason,
    _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
    output_tokens,
    _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    start_ns,
    CASE WHEN first_ns BETWEEN 0 AND e2e_ns THEN start_ns + first_ns END AS first_token_ns,
    CASE WHEN last_ns BETWEEN 0 AND e2e_ns THEN start_ns + last_ns END AS last_token_ns,
    start_ns + e2e_ns AS end_ns,
    delay_ns AS send_delay_ns,
    start_ns + scheduled_ns AS scheduled_ns,
    CASE WHEN scheduled_ns + queue_ns IS NOT NULL THEN start_ns + greatest(scheduled_ns - queue_ns, delay_ns) END
        AS queued_ns
FROM _client_spans;

INSERT INTO _source_problems
SELECT instance, 'request', 'with no recorded time of sending, so shown evenly spaced', count(*)
FROM _client_spans JOIN _client_timings USING (span_id) WHERE sending = 'unknown' GROUP BY instance;

INSERT INTO _source_tokens SELECT span_id, start_ns + unnest(offsets_ns), true, NULL FROM _client_spans;
"""

SOURCE = Source(
    name="client",
    engine=None,
    request_span=None,
    sql=_SQL,
    abilities=frozenset({Ability.TOKEN_TIMES, Ability.CACHE_HITS}),
    phases={},
    omits="",
)
