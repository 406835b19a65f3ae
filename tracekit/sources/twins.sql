-- One engine may be recorded twice, as vLLM is by its own spans and by our plug-in. Only the fuller record is read.

CREATE TEMP TABLE twin_requests AS
WITH requests AS (
    SELECT *, if(key IS NULL, _bare_foreign_id(request_id), _bare_id(request_id)) AS id
    FROM _source_requests JOIN _sources USING (source)
)
SELECT DISTINCT lesser.instance, lesser.source, lesser.span_id, fuller.instance AS fuller_instance
FROM requests AS lesser JOIN requests AS fuller USING (id)
WHERE fuller.rank < lesser.rank AND lesser.start_ns <= fuller.end_ns AND fuller.start_ns <= lesser.end_ns;

-- Either record may be a sample. A few ids in common prove nothing: a retry takes its id to another replica.
CREATE TEMP TABLE twins AS
WITH
    sizes AS (SELECT instance, source, rank, count(*) AS requests FROM _source_requests JOIN _sources USING (source) GROUP BY ALL),
    shared AS (
        SELECT instance, source, count(DISTINCT span_id) AS requests, list(DISTINCT fuller_instance) AS others
        FROM twin_requests GROUP BY ALL
    )
SELECT instance, source, sizes.requests - coalesce(shared.requests, 0) AS unmatched
FROM sizes LEFT JOIN shared USING (instance, source)
WHERE rank > (SELECT min(rank) FROM sizes AS own WHERE own.instance = sizes.instance)
    OR 2 * shared.requests > least(sizes.requests, (SELECT sum(requests) FROM sizes AS other WHERE list_contains(others, other.instance)));

DELETE FROM _source_requests WHERE (instance, source) IN (SELECT (instance, source) FROM twins);

INSERT INTO _source_problems
SELECT NULL, source || ' request span', 'left out: the same engine is also recorded more fully, without those requests', unmatched
FROM twins;

DROP TABLE twins;
DROP TABLE twin_requests;
