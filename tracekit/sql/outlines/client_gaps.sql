-- Where the engine's spans have no token times and its client's do, the client's gaps stand in.

CREATE TABLE _borrowers AS
SELECT request_no, first_token_ns, offsets_ns, client.worst_gap_ns
FROM _clients AS client JOIN _requests USING (request_no)
WHERE NOT EXISTS (FROM _tokens) AND first_token_ns IS NOT NULL AND list_min(offsets_ns) >= 0
    AND list_max(offsets_ns) <= client.e2e_ns AND offsets_ns = list_sort(offsets_ns);

INSERT INTO _tokens BY NAME
WITH arrivals AS (
    SELECT request_no, generate_subscripts(offsets_ns, 1) AS token_no, first_token_ns + unnest(offsets_ns) - offsets_ns[1] AS time_ns
    FROM _borrowers
)
SELECT *, time_ns - lag(time_ns) OVER (PARTITION BY request_no ORDER BY token_no) AS gap_ns, token_no = 1 AS is_first
FROM arrivals;

UPDATE _requests SET worst_gap_ns = borrower.worst_gap_ns
FROM _borrowers AS borrower WHERE _requests.request_no = borrower.request_no;
