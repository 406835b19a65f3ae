// A short window on one axis: every request as a bar coloured by phase, above the steps that they shared.

const [LONGEST_CLOSEUP_MS, CLOSEUP_STEPS] = [60_000, 40];
const [MOST_BARS, MOST_PIECES, MOST_MEMBERS] = [400, 8000, 6];
const [BARS_PX, NAMED_BAR_PX, STEPS_PX] = [400, 14, 34];

// A window that shows an interval with some of what came before and after.
function viewAround(outline, instances, interval) {
  const stepMs = outline.instances[instances.at(-1)].step_ms ?? 25;
  const spanMs = Math.min(Math.max(2.5 * lengthMs(interval), CLOSEUP_STEPS * stepMs), LONGEST_CLOSEUP_MS);
  const middleMs = Math.max((interval.start_ms + interval.end_ms) / 2, interval.end_ms - spanMs / 3);
  return { instances, window: [middleMs - spanMs / 2, middleMs + spanMs / 2] };
}

async function closeUp(screen, pack, view, followedNo, moveTo) {
  const { outline, picks, clock } = screen;
  const { instances, window } = view;
  const isHere = (one) => overlaps(one, window) && instancesOf(one).some((id) => instances.includes(id));
  const open = pack.requests.filter((one) => one.request_id != null && isHere(one));
  const step = picks.step == null ? null : pack.step(picks.step);
  const culpritNo = step && pack.shares(step)[0]?.request_no;
  const roles = new Map([[followedNo, "this request"], [culpritNo, "longest prompt of the step"]]);
  // If they are too many, those that only wait through the whole window are the first to go.
  const onlyWaits = (one) => !roles.has(one.request_no) && one.start_ms + (one.ttft_ms ?? Infinity) > window[1];
  const shown = open.toSorted((a, b) => roles.has(b.request_no) - roles.has(a.request_no) || onlyWaits(a) - onlyWaits(b)).slice(0, MOST_BARS);
  shown.sort((a, b) => a.start_ms - b.start_ms);

  const frame = new Frame(screen, window);
  const { bottomPx, phases, isThinned } = drawBars(screen, frame, pack, shown, roles, step);
  let top = bottomPx + 8;
  for (const instance of instances) top = drawSteps(screen, frame, pack, outline.instances[instance], top) + 4;
  if (step) frame.box(step, 0, top - 4, "none", { is_picked: true, label: "picked step" }, 3);

  const unheld = screen.overview.requests.filter((one) => one.request_id == null && isHere(one));
  const notes = [
    open.length > shown.length && `Of ${whole(open.length)} open requests, ${MOST_BARS} are drawn; zoom in for the rest.`,
    unheld.length > 0 && `${tally(unheld)} more were open, which this report does not hold.`,
    isThinned && "The thinnest pieces are left out; zoom in to see them.",
    outline.instances[instances[0]].method !== "steps" && outline.why_no_steps,
  ];
  const names = instances.map((id) => outline.instances[id].name).join(" and ");
  return [
    el("h5", null, `${counted(open.length, "request")} on ${names}, ${clock.range(window)}`),
    el("div", { class: "tk-menu" }, closeUpControls(screen, view, moveTo)),
    step && stepCard(screen, pack, step),
    el("p", { class: "tk-legend" }, Object.keys(outline.colours).filter((one) => phases.has(one)).map((one) => el("span", null, phaseName(outline, one)))),
    frame.boxes.length ? await frame.draw("close-up", top) : emptyNote("Nothing that is held here ran in this time."),
    hint(notes.filter(Boolean).join(" ")),
  ];
}

function closeUpControls({ outline }, { instances, window: [since, until] }, moveTo) {
  const move = (label, shift, growth) => {
    const [middleMs, halfMs] = [(since + until) / 2 + shift * (until - since), (growth * (until - since)) / 2];
    const window = [middleMs - halfMs, middleMs + halfMs];
    const disabled = halfMs > LONGEST_CLOSEUP_MS || halfMs < 1 || window[0] > outline.domain_ms[1] || window[1] < outline.domain_ms[0];
    return button(label, () => moveTo({ instances, window }), { disabled });
  };
  const all = Object.values(outline.instances).map((one) => [one.id, one.name]);
  return [
    move("Earlier", -0.5, 1), move("Later", 0.5, 1), move("Zoom in", 0, 0.5), move("Zoom out", 0, 2),
    all.length > instances.length && menu("Instance", all, instances[0], (id) => moveTo({ instances: [id], window: [since, until] })),
  ];
}

function drawBars({ outline }, frame, pack, requests, roles, step) {
  const rowPx = clamp(BARS_PX / requests.length, 1.5, NAMED_BAR_PX + 2);
  const mostPieces = Math.floor(MOST_PIECES / requests.length);
  let [top, isThinned] = [2, false];
  const phases = new Set();
  for (const request of requests) {
    const role = roles.get(request.request_no);
    const heightPx = role ? Math.max(rowPx, NAMED_BAR_PX) : rowPx;
    const bottom = top + heightPx - (heightPx > 4 ? 1.5 : 0.3);
    const open = `request:${request.request_no}`;
    if (heightPx >= 11) frame.rowName(top + heightPx / 2 - 1, request.request_id, { action: open, is_bold: Boolean(role), tip: role ? `${request.request_id}: ${role}` : request.request_id });
    const pieces = joinAlike(phasesOf(outline, pack, request, [frame.sinceMs, frame.untilMs]), frame.pixelMs);
    // Decoding is the ground on which a stream's other pieces are drawn.
    const decoding = pieces.filter((piece) => piece.phase === "decode");
    const ground = decoding.length ? [{ phase: "decode", start_ms: decoding[0].start_ms, end_ms: decoding.at(-1).end_ms }] : [];
    const others = pieces.filter((piece) => piece.phase !== "decode").sort((a, b) => lengthMs(b) - lengthMs(a));
    isThinned ||= others.length > mostPieces;
    for (const piece of [...ground, ...others.slice(0, mostPieces)]) {
      const words = outline.phases[piece.phase][0];
      const time = ground.includes(piece) ? {} : { "in view": (piece.is_estimate ? "~" : "") + duration(lengthMs(piece)) };
      const more = { action: stepAction(piece.step) ?? open, tip: { request: request.request_id, phase: words, ...time }, label: `${request.request_id}: ${words}` };
      const is_picked = Boolean(role) && piece.phase === "prefill" && step != null && overlaps(piece, [step.start_ms + 0.002, step.end_ms - 0.002]);
      frame.box(piece, top, bottom, outline.colours[piece.phase], { ...more, is_estimate: piece.is_estimate, is_picked });
      phases.add(piece.phase);
    }
    top += heightPx;
  }
  return { bottomPx: top, phases, isThinned };
}

// The engine's ordinary breath between two steps is not drawn, and neighbours of one phase become one piece.
function joinAlike(pieces, pixelMs) {
  const joined = [];
  for (const piece of pieces) {
    const last = joined.at(-1);
    const isBreath = piece.phase === "host" && (lengthMs(piece) < pixelMs || lengthMs(piece) < lengthMs(piece.step ?? piece) / 4);
    if (last && (isBreath || (last.phase === piece.phase && (piece.phase === "decode" || lengthMs(piece) < 4 * pixelMs)))) last.end_ms = piece.end_ms;
    else joined.push({ ...piece });
  }
  return joined;
}

// A box for each step, or for each few where they are thin. Prompts fill as much of its height as they took of its time.
function drawSteps({ outline }, frame, pack, engine, top) {
  const hasSteps = engine.method === "steps";
  const window = [frame.sinceMs, frame.untilMs];
  const bottom = top + STEPS_PX;
  const tip = hasSteps ? "Green is decoding, and blue is prompts." : "When prompts seem to have run.";
  frame.rowName(top + STEPS_PX / 2, hasSteps ? `${engine.role ?? "engine"} steps` : "prompts, inferred", { is_bold: true, tip });
  for (const group of visibleGroups(pack.during("steps", engine.id, window), 4 * frame.pixelMs)) {
    const longest = largest(group, (step) => lengthMs(step) / step.num_steps);
    const cutPx = top + STEPS_PX * (sum(group, (step) => step.prompt_ms) / sum(group, lengthMs) || 0);
    const extent = { start_ms: group[0].start_ms, end_ms: group.at(-1).end_ms - 0.6 * frame.pixelMs };
    const label = stepInWords(longest);
    const more = { action: stepAction(longest), label, tip: group.length > 1 ? `The longest of ${group.length} here: ${label}` : label };
    if (cutPx > top) frame.box(extent, top, cutPx, outline.colours.prefill, { ...more, is_estimate: longest.is_estimate }, 1);
    if (hasSteps && cutPx < bottom) frame.box(extent, cutPx, bottom, outline.colours.decode, more, 1);
  }
  for (const pause of pack.during("pauses", engine.id, window)) {
    frame.box(pause, top, bottom, outline.colours.host, { tip: `Paused for ${duration(lengthMs(pause))} (${pause.reason})` });
  }
  return bottom;
}

function stepInWords(step) {
  if (step.step_id_no == null) return `Prompts seem to have run for about ${duration(step.prompt_ms)}`;
  const decodes = counted(step.decode_seqs, "decode");
  if (step.num_steps > 1) return `${whole(step.num_steps)} plain steps from ${step.step_id_no} took ${duration(lengthMs(step))}: ${decodes} each`;
  return `Step ${step.step_id_no} took ${duration(lengthMs(step))}: ${counted(step.prompt_tokens, "prompt token")} and ${decodes}`;
}

function stepCard({ outline }, pack, step) {
  const engine = outline.instances[step.instance];
  const steps = pack.where("steps", "instance", step.instance);
  const [before, next] = [-1, 1].map((shift) => steps[steps.indexOf(step) + shift]);
  const idleMs = step.has_successor && next?.step_no === step.step_no + step.num_steps ? next.start_ms - step.end_ms : 0;
  const pauseMs = pausedMs(pack, step.instance, { start_ms: step.start_ms, end_ms: step.end_ms + idleMs });
  const evicted = pack.tables.preemptions.filter((one) => one.instance === step.instance && one.step_id != null && one.step_id === step.step_id_no);
  const shares = pack.shares(step);
  const readLabel = outline.group_labels[0] && labelReader(outline, outline.group_labels[0]);
  const row = (share, owner = pack.request(share.request_no)) => [
    requestLink(owner), (owner && readLabel?.(owner)) ?? "", phaseName(outline, share.kind),
    share.new_tokens == null ? "?" : whole(share.new_tokens), (step.is_estimate ? "~" : "") + duration(share.share_ms),
  ];
  const headers = ["prompt of", outline.group_labels[0] ?? "", "work", "tokens", "its share"];
  const neighbour = (label, other) => other && el("button", { class: "tk-button", "data-key": label, "data-action": stepAction(other) }, label);
  return el("div", { class: "tk-card tk-step", tabindex: -1 },
    el("b", null, stepInWords(step), "."),
    engine.token_budget && step.step_id_no != null && ` The token budget is ${whole(engine.token_budget)}.`,
    step.num_waiting > 0 && ` It left ${counted(step.num_waiting, "request")} waiting ${outline.queue_reasons[step.wait_reason] ?? ""}`.trimEnd() + ".",
    pauseMs > 0 && ` The host paused for ${duration(pauseMs)} during it or just after.`,
    idleMs - pauseMs > lengthMs(step) && ` No step ran for ${duration(idleMs)} after it.`,
    evicted.length > 0 && [" It preempted ", listed(evicted.slice(0, MOST_MEMBERS).map((one) => requestLink(pack.request(one.request_no)))), "."],
    shares.length > 0 && plainTable(headers, shares.slice(0, MOST_MEMBERS).map((share) => row(share)), 3),
    shares.length > MOST_MEMBERS && hint(`And ${counted(shares.length - MOST_MEMBERS, "shorter prompt")}.`),
    el("div", { class: "tk-menu" }, neighbour("Step before", before), neighbour("Step after", next)),
  );
}
