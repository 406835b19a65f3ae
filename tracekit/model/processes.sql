-- Each engine process is an instance of its own. Of those with one id, the later ones are `id#2`, `id#3` and so on.

CREATE TABLE _processes AS
WITH writers AS (SELECT DISTINCT writer_id, given_id, host_process FROM _chosen_resources)
SELECT
    *,
    if(is_engine, row_number() OVER (PARTITION BY given_id, is_engine ORDER BY first_ns, host_process, process_id), 1)
        AS process_no,
    given_id || if(process_no > 1, '#' || process_no, '') AS instance
FROM _digest_processes JOIN writers USING (writer_id);

CREATE TABLE _run_resources AS
SELECT resource.resource_id, run, instance, since_ns, until_ns, attributes
FROM _chosen_resources AS resource JOIN _processes USING (writer_id);

CREATE VIEW _spans AS
SELECT instance, span.* FROM store.spans AS span JOIN _run_resources USING (resource_id)
WHERE start_ns BETWEEN since_ns AND until_ns;
