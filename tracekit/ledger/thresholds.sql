-- Every judgement that the ledger makes of what is ordinary. docs/diagnosis.md gives the reasons.

-- Streams are expected to put up with this much prompt work between two tokens.
CREATE TEMP MACRO _tolerated_prompt_ns(decode_step_ns) AS 4 * decode_step_ns;
-- Any engine spends this much between steps.
CREATE TEMP MACRO _ordinary_host_ns(busy_ns) AS busy_ns // 10;
-- A request waits out the running step, and then needs one of its own.
CREATE TEMP MACRO _ordinary_wait_ns(decode_step_ns) AS 2 * decode_step_ns;
CREATE TEMP MACRO _is_outsized(size, typical_size) AS size >= 4 * typical_size;
CREATE TEMP MACRO _is_surprise(busy_ns, predicted_ns) AS busy_ns > 2 * predicted_ns;
-- The cost model is not trusted for a step with more attention than this.
CREATE TEMP MACRO _is_usual_work(pairs, typical_pairs) AS pairs <= 4 * typical_pairs;
-- If every step has drafts, what they cost cannot be fitted. Each draft of a sequence is then taken to add a fifth of a step.
CREATE TEMP MACRO _assumed_draft_cost(drafts_per_seq) AS 1 + 0.2 * drafts_per_seq;
-- Fuller than this, a pool may have been what stopped admission.
CREATE TEMP MACRO _is_full_pool(used_blocks, num_blocks) AS used_blocks >= 0.9 * num_blocks;
-- An engine needs a few steps to notice that a client has gone.
CREATE TEMP MACRO _ordinary_abort_ns(decode_step_ns) AS 10 * decode_step_ns;
-- A router that picks at random leaves an instance about this many requests where the mean is `mean`.
CREATE TEMP MACRO _fair_at_most(mean) AS mean + 1 + sqrt(mean);
-- One part of a client's lag that explains the whole.
CREATE TEMP MACRO _is_most_of(part_ns, whole_ns) AS 2 * part_ns >= whole_ns;

-- For instances without steps.
-- Less than this is the rounding of times that were written in seconds.
CREATE TEMP MACRO _rounding_ns() AS 10000;
-- A stream cannot have needed less than this for its own tokens.
CREATE TEMP MACRO _least_decode_ns(decode_step_ns, gaps) AS 0.8 * decode_step_ns * gaps;
CREATE TEMP MACRO _is_odd_prefill(own_ns, usual_ns) AS own_ns > 3 * usual_ns;
CREATE TEMP MACRO _is_slower_stream(ratio, lost_ns, gap_ns) AS ratio > 1.25 AND lost_ns > 10 * gap_ns;
CREATE TEMP MACRO _is_far_slower_stream(ratio) AS ratio > 2;
CREATE TEMP MACRO _is_roomy(running, most_running) AS running < 0.7 * most_running;
CREATE TEMP MACRO _is_overtaken(times, wait_ns, decode_step_ns) AS times >= 3 AND wait_ns > 10 * decode_step_ns;
-- The most of a prompt's window that is put down to decoding. Unmixed, it still holds the step then running.
CREATE TEMP MACRO _most_decode_share(mixes_steps) AS if(mixes_steps, 0.9, 0.5);
-- A decode step is timed by the third of streams that met the fewest prompts, which can take half of their time at most.
CREATE TEMP MACRO _calm_stream_quantile() AS 1 / 3;
CREATE TEMP MACRO _most_prompt_share() AS 0.5;

-- A time with no request open is idle if steady arrivals would not leave it by chance.
CREATE TEMP MACRO _least_idle_ns(arrival_gap_ns) AS least(greatest(10e9, 30.0::DOUBLE * arrival_gap_ns), 60e9);
