"""A run that has `client_request` spans and no others. Each has its tokens, and nothing behind them."""

from tracekit.model.abilities import Ability
from tracekit.sources.source import Source

_SQL = """
CREATE VIEW _client_spans AS
SELECT
    *,
    greatest(end_ns - start_ns, 0) AS e2e_ns,
    list_sort([ns FOR ns IN _ints(attributes, 'tracekit.client.token_offsets_ns') IF ns BETWEEN 0 AND e2e_ns])
        AS offsets_ns,
    coalesce(offsets_ns[1], _int(attributes, 'tracekit.client.first_token_offset_ns')) AS first_ns,
    coalesce(offsets_ns[-1], _int(attributes, 'tracekit.client.last_token_offset_ns')) AS last_ns
FROM _spans
WHERE name = 'client_request';

INSERT INTO _source_requests BY NAME
SELECT
    instance,
    trace_id,
    span_id,
    _client_request_id(attributes, span_id) AS request_id,
    _client_status(attributes, status_code) AS status,
    _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason,
    _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
    coalesce(_int(attributes, 'gen_ai.usage.output_tokens'), len(offsets_ns)) AS output_tokens,
    _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    start_ns,
    CASE WHEN first_ns BETWEEN 0 AND e2e_ns THEN start_ns + first_ns END AS first_token_ns,
    CASE WHEN last_ns BETWEEN 0 AND e2e_ns THEN start_ns + last_ns END AS last_token_ns,
    start_ns + e2e_ns AS end_ns,
    least(greatest(coalesce(_int(attributes, 'tracekit.client.send_delay_ns'), 0), 0), first_ns, e2e_ns)
        AS send_delay_ns
FROM _client_spans;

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
