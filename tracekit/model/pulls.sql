-- What `tracekit pull` noted of its files. Their cut edges are no damage, and only their windows are selected.

-- The notes count only if the run holds nothing but pulled spans, and clients'. A lake has its own account.
CREATE TABLE _pulls AS
WITH
    notes AS (
        SELECT
            _int(attributes, 'tracekit.pull.since_ns') AS since_ns,
            _int(attributes, 'tracekit.pull.until_ns') AS until_ns,
            _int(attributes, 'tracekit.pull.read_since_ns') AS read_since_ns,
            _int(attributes, 'tracekit.pull.read_until_ns') AS read_until_ns,
            _int(attributes, 'tracekit.pull.first_ns') AS first_ns,
            _int(attributes, 'tracekit.pull.last_ns') AS last_ns,
            _int(attributes, 'tracekit.pull.spans') AS spans,
            _text(attributes, 'tracekit.pull.trace_id') AS trace_id,
            _flag(attributes, 'tracekit.pull.is_filtered') AS is_filtered,
            _int(attributes, 'tracekit.pull.cut_searches') AS cut_searches,
            _int(attributes, 'tracekit.pull.partial_traces') AS partial_traces
        FROM store.resources
        WHERE since_ns < until_ns AND NOT EXISTS (FROM _excerpt)
    ),
    held AS (
        SELECT
            count(*) FILTER (name != 'client_request') AS spans,
            coalesce(min(start_ns) FILTER (name != 'client_request'), min(start_ns)) AS first_ns,
            coalesce(max(end_ns) FILTER (name != 'client_request'), max(end_ns)) AS last_ns
        FROM store.spans SEMI JOIN _chosen_resources USING (resource_id) WHERE EXISTS (FROM notes)
    )
SELECT note.*, held.first_ns AS held_first_ns, held.last_ns AS held_last_ns
FROM notes AS note, held
WHERE note.since_ns <= held.last_ns AND note.until_ns > held.first_ns
QUALIFY held.spans <= sum(note.spans) OVER ()
    AND held.first_ns >= min(note.first_ns) OVER () AND held.last_ns <= max(note.last_ns) OVER ();

-- A side is null if nothing shows that the run went on past it.
CREATE TABLE _pulled_window AS
SELECT
    if(
        min(held_first_ns) < min(since_ns) OR EXISTS (
            FROM _digest_steps SEMI JOIN _processes USING (process_id)
            WHERE position = 1 AND step_id > 0 AND EXISTS (FROM _pulls)
        ),
        min(since_ns),
        NULL
    ) AS since_ns,
    if(max(held_last_ns) >= max(until_ns), max(until_ns), NULL) AS until_ns
FROM _pulls;

INSERT INTO _excerpt
SELECT
    NULL,
    if(any_value(cut.since_ns) IS NULL, 0, min(read_since_ns)),
    if(any_value(cut.until_ns) IS NULL, 9223372036854775807, max(read_until_ns)),
    bool_or(is_filtered)
FROM _pulls, _pulled_window AS cut
HAVING bool_or(is_filtered OR cut.since_ns IS NOT NULL OR cut.until_ns IS NOT NULL) OR count(*) > 1;

-- Before each pull, back to the one before it; and after the last.
INSERT INTO _unread
SELECT
    coalesce(max(read_until_ns) OVER (ORDER BY read_since_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 0) AS from_ns,
    -- Steps that list only their changes cannot be read until the next full list.
    read_since_ns + (_pulls.since_ns - read_since_ns) // 2
FROM _pulls, _pulled_window AS cut
QUALIFY from_ns < read_since_ns AND (from_ns > 0 OR cut.since_ns IS NOT NULL)
UNION ALL
SELECT until_ns, 9223372036854775807 FROM _excerpt WHERE EXISTS (FROM _pulls) AND until_ns < 9223372036854775807;

INSERT INTO _source_problems
SELECT NULL, 'search', 'cut short by the backend''s limit during the pull, so some requests or steps are missing', cut_searches
FROM _pulls
UNION ALL
SELECT NULL, 'trace', 'that the backend gave only in part, or not at all', partial_traces FROM _pulls;
