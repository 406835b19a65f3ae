-- Which source and run each resource belongs to.

CREATE TABLE _resources AS
WITH signs AS (SELECT resource_id, arg_min(source, rank) AS source FROM _signs JOIN _sources USING (source) GROUP BY ALL)
SELECT *, coalesce(given_run, source, 'unnamed') AS run, run = 'aiperf-warmup' AS is_warm_up
FROM _writers LEFT JOIN signs USING (resource_id);

-- Runs of our own schema that nobody named, of one model, are one service: they have the same `fleet`.
CREATE VIEW _run_facts AS
WITH facts AS (
    SELECT
        run,
        bool_or(is_warm_up) AS is_warm_up,
        bool_or(coalesce(_flag(attributes, 'tracekit.run.predicted'), false)) AS is_predicted,
        -- An engine with neither a name nor a file calls its run after the time.
        bool_or(_flag(attributes, 'tracekit.run.unnamed')) OR run ~ '\d{4}-\d\d-\d\d-\d{6}' AS is_unnamed,
        list_sort(list_distinct(list(_text(attributes, 'gen_ai.request.model')))) AS models
    FROM _resources
    GROUP BY run
)
SELECT run, is_predicted, is_warm_up, if(is_unnamed AND NOT is_predicted, 'servers of ' || models::VARCHAR, NULL) AS fleet
FROM facts;
