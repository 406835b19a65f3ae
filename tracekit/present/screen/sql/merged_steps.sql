-- Where steps are too many to hold, each run of plain ones, which decode the same requests at the usual pace, is one row.

CREATE OR REPLACE TEMP TABLE _detailed_steps AS
WITH
    judged AS (
        SELECT
            *,
            prompt_ns = 0 AND has_successor AND end_ns - lag(end_ns) OVER in_order <= 1.5 * median(end_ns - start_ns) OVER nearby
                IS TRUE AS is_plain,
            step_no IN (SELECT unnest([first_step_no, last_step_no + 1]) FROM _stretches) AS changes_members
        FROM _detailed_steps
        WINDOW in_order AS (ORDER BY step_no), nearby AS (ORDER BY step_no ROWS BETWEEN 50 PRECEDING AND 50 FOLLOWING)
    ),
    marked AS (
        SELECT *, (is_plain AND NOT changes_members AND lag((is_plain, step_no)) OVER in_order = (true, step_no - 1))
            IS NOT TRUE AS is_first
        FROM judged WINDOW in_order AS (ORDER BY step_no)
    ),
    parted AS (SELECT *, max(if(is_first, step_no, NULL)) OVER (ORDER BY step_no) AS first_no FROM marked),
    runs AS (SELECT first_no AS step_no, max(end_ns) AS last_ns, count(*) AS merged FROM parted GROUP BY first_no)
SELECT step.* REPLACE (last_ns AS end_ns, merged AS num_steps) FROM _detailed_steps AS step JOIN runs USING (step_no);
