// What one step did, and whose prompts were in it.

const MOST_MEMBERS = 6;

function stepInWords(step) {
  if (step.step_id_no == null) return `Prompts seem to have run for about ${duration(step.prompt_ms)}`;
  const decodes = counted(step.decode_seqs, "decode");
  if (step.num_steps > 1)
    return `${whole(step.num_steps)} plain steps from ${step.step_id_no} took ${duration(lengthMs(step))}: ${decodes} each`;
  return `Step ${step.step_id_no} took ${duration(lengthMs(step))}: ${counted(step.prompt_tokens, "prompt token")} and ${decodes}`;
}

function stepCard({ outline }, pack, step) {
  const engine = outline.instances[step.instance];
  const steps = pack.where(tableOf(step), "instance", step.instance);
  const [before, next] = [-1, 1].map((shift) => steps[steps.indexOf(step) + shift]);
  const idleMs =
    step.has_successor && next?.step_no === step.step_no + step.num_steps ? next.start_ms - step.end_ms : 0;
  const pauseMs = pausedMs(pack, step.instance, { start_ms: step.start_ms, end_ms: step.end_ms + idleMs });
  const evicted = pack.tables.preemptions.filter(
    (one) => one.instance === step.instance && one.step_id != null && one.step_id === step.step_id_no,
  );
  const shares = pack.shares(step);
  const readLabel = outline.sender_label && labelReader(outline, outline.sender_label);
  const row = (share, owner = pack.request(share.request_no)) => [
    requestLink(owner),
    (owner && readLabel?.(owner)) ?? "",
    phaseName(outline, share.kind),
    share.new_tokens == null ? "?" : whole(share.new_tokens),
    (step.is_estimate && !step.is_batch ? "~" : "") + duration(share.share_ms),
  ];
  const headers = ["prompt of", outline.sender_label ?? "", "work", "tokens", "its share"];
  const neighbour = (label, other) =>
    other && el("button", { class: "tk-button", "data-key": label, "data-action": stepAction(other) }, label);
  return el(
    "div",
    { class: "tk-card tk-step", tabindex: -1 },
    el("b", null, stepInWords(step), "."),
    engine.token_budget && step.step_id_no != null && ` The token budget is ${whole(engine.token_budget)}.`,
    step.num_waiting > 0 &&
      ` It left ${counted(step.num_waiting, "request")} waiting ${outline.queue_reasons[step.wait_reason] ?? ""}`.trimEnd() +
        ".",
    pauseMs > 0 && ` The host paused for ${duration(pauseMs)} during it or just after.`,
    idleMs - pauseMs > lengthMs(step) && ` No step ran for ${duration(idleMs)} after it.`,
    evicted.length > 0 && [
      " It preempted ",
      listed(evicted.slice(0, MOST_MEMBERS).map((one) => requestLink(pack.request(one.request_no)))),
      ".",
    ],
    shares.length > 0 &&
      plainTable(
        headers,
        shares.slice(0, MOST_MEMBERS).map((share) => row(share)),
        3,
      ),
    shares.length > MOST_MEMBERS && hint(`And ${counted(shares.length - MOST_MEMBERS, "shorter prompt")}.`),
    el("div", { class: "tk-menu" }, neighbour("Step before", before), neighbour("Step after", next)),
  );
}
