-- The place and time of the finding that is being explained, which `Case` puts in variables.

CREATE OR REPLACE TEMP MACRO _is_in_an_episode(start_ns, end_ns) AS
    len([1 FOR one IN getvariable('case_episodes')::BIGINT[][] IF end_ns >= one[1] AND start_ns <= one[2]]) > 0;

CREATE OR REPLACE TEMP MACRO _is_on_scene(instance, start_ns, end_ns) AS
    list_contains(getvariable('case_instances')::VARCHAR[], instance) AND _is_in_an_episode(start_ns, end_ns);

CREATE OR REPLACE TEMP VIEW _case_charges AS
FROM _placed_charges WHERE cause = getvariable('case_cause')::VARCHAR
QUALIFY _is_on_scene(instance, start_ns, end_ns) OR NOT bool_or(_is_on_scene(instance, start_ns, end_ns)) OVER ();

-- Whoever was there then, selected or not.
CREATE OR REPLACE TEMP VIEW _suspects AS
FROM _requests WHERE request_no IN (
    SELECT request_no FROM _stays AS stay JOIN _requests AS request USING (request_no)
    WHERE _is_on_scene(stay.instance, start_ns, end_ns)
);

CREATE OR REPLACE TEMP VIEW _case_steps AS FROM _met_steps WHERE _is_on_scene(instance, start_ns, end_ns);
CREATE OR REPLACE TEMP VIEW _case_costs AS FROM _case_steps JOIN _step_parts USING (step_no);

-- For a QUALIFY: whether a request did a large part of the harm, or far more than most who did any.
CREATE OR REPLACE TEMP MACRO _stands_out(harm) AS harm >= 0.1 * sum(harm) OVER ()
    OR _is_outsized(harm, median(harm) OVER ());
