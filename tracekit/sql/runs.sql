-- Reading attributes, and the runs that a store holds.

-- A value of the wrong type reads as null, like a missing one.
CREATE MACRO _text(attributes, name) AS attributes[name] ->> '$';
CREATE MACRO _int(attributes, name) AS try_cast(attributes[name] AS BIGINT);
CREATE MACRO _real(attributes, name) AS try_cast(attributes[name] AS DOUBLE);
CREATE MACRO _flag(attributes, name) AS try_cast(attributes[name] AS BOOLEAN);
CREATE MACRO _ints(attributes, name) AS try_cast(attributes[name] AS BIGINT[]);
CREATE MACRO _texts(attributes, name) AS try_cast(attributes[name] AS VARCHAR[]);

CREATE TABLE _resources AS
SELECT
    resource_id,
    coalesce(nullif(_text(attributes, 'tracekit.run.name'), ''), 'unnamed') AS run,
    coalesce(_text(attributes, 'service.instance.id'), hex(resource_id)) AS instance,
    attributes
FROM store.resources;

CREATE VIEW _runs AS
SELECT DISTINCT run
FROM store.spans AS span JOIN _resources USING (resource_id)
WHERE name IN ('request', 'request_arrived') AND _int(span.attributes, 'tracekit.request.key') IS NOT NULL;
