-- For sources to build on, beside those of store/attributes.sql.

-- Any service may happen to use a span's name. One that has nothing to say of an LLM is not a request.
CREATE MACRO _is_about_llm(attributes) AS
    len([key FOR key IN map_keys(attributes) IF starts_with(key, 'gen_ai.') OR starts_with(key, 'tracekit.')]) > 0;

CREATE MACRO _count(tokens) AS CASE WHEN tokens BETWEEN 0 AND 1e9 THEN tokens END;

CREATE MACRO _client_status(attributes, status_code) AS
    coalesce(_text(attributes, 'tracekit.request.status'), if(status_code = 2, 'failed', 'ok'));

CREATE MACRO _client_request_id(attributes, span_id) AS
    coalesce(_text(attributes, 'gen_ai.response.id'), 'index-' || _int(attributes, 'tracekit.client.index'), span_id);

-- vLLM puts a prefix on the id that it was sent, and in its own spans, a completion's prompt number after it.
CREATE MACRO _bare_id(id) AS regexp_replace(id, '^(chat)?cmpl-', '');
CREATE MACRO _bare_foreign_id(id) AS _bare_id(if(starts_with(id, 'cmpl-'), regexp_replace(id, '-\d+$', ''), id));

CREATE TABLE _sources (source VARCHAR, rank INTEGER, engine VARCHAR, abilities VARCHAR[]);
