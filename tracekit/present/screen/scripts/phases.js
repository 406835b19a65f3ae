// Lays a request's ledger out in time, as the SQL macro `waterfall` does. A test holds the two together.

// For each state of an admitted request: the phase of its own part of a step, and that of the rest.
const ADMITTED = {
  prefilling: ["prefill", "prefill_wait"],
  streaming: ["decode", "interference"],
  recomputing: ["recompute", "recompute"],
};

function phasesOf(outline, pack, request, [since, until] = [-Infinity, Infinity]) {
  const pieces = pack.of("states", request).flatMap((whole) => {
    const state = { ...whole, start_ms: Math.max(whole.start_ms, since), end_ms: Math.min(whole.end_ms, until) };
    if (lengthMs(state) <= 0) return [];
    const engine = outline.instances[state.instance];
    const steps = pack.during("steps", state.instance, [state.start_ms, state.end_ms]);
    if (state.state in ADMITTED)
      return (engine.method === "steps" ? stepByStep : byOverlap)(pack, request, state, steps, engine);
    return [{ ...state, phase: state.state, step: stepWaitedFor(state, steps) }];
  });
  return pieces.filter((piece) => lengthMs(piece) > 1e-6);
}

// The step that evicted it, or else the longest that it waited out.
function stepWaitedFor({ state }, steps) {
  return state === "preempted" ? steps[0] : ["queue", "interference"].includes(state) ? largest(steps, lengthMs) : null;
}

// The first `share` of an interval is one phase, and the rest another.
function split({ start_ms, end_ms }, share, [first, rest], more) {
  const cutMs = start_ms + clamp(share, 0, 1) * (end_ms - start_ms);
  return [
    { start_ms, end_ms: cutMs, phase: first, ...more },
    { start_ms: cutMs, end_ms, phase: rest, ...more },
  ];
}

// Calls `inside` for each step's part of the state, and `between` for each time that is in none.
function alongSteps(state, steps, inside, between) {
  let [atMs, before] = [state.start_ms, steps.before];
  const pieces = [];
  for (const step of steps) {
    const part = { start_ms: Math.max(step.start_ms, atMs), end_ms: Math.min(step.end_ms, state.end_ms) };
    pieces.push(...between({ start_ms: atMs, end_ms: part.start_ms }, before), ...inside(part, step));
    [atMs, before] = [Math.max(atMs, part.end_ms), step];
  }
  return [...pieces, ...between({ start_ms: atMs, end_ms: state.end_ms }, before)];
}

function pausedMs(pack, instance, { start_ms, end_ms }) {
  const pauses = pack.during("pauses", instance, [start_ms, end_ms]);
  return sum(pauses, (pause) => Math.min(pause.end_ms, end_ms) - Math.max(pause.start_ms, start_ms));
}

function stepByStep(pack, request, state, steps, engine) {
  const lessPauses = (interval, step, book) =>
    alongSteps(
      interval,
      pack.during("pauses", state.instance, [interval.start_ms, interval.end_ms]),
      (part) => [{ ...part, phase: "host", step }],
      book,
    );
  const decodes = pack.of("stretches", request).filter((one) => one.kind === "decode");
  function ownShare(step) {
    const busyMs = lengthMs(step) - pausedMs(pack, state.instance, step);
    const isDecoding = engine.is_pipeline ? state.state === "streaming" : decodes.some((one) => holdsStep(one, step));
    const prompt = pack
      .shares(step)
      .find((share) => share.request_no === request.request_no && share.kind === "prefill");
    return (isDecoding ? busyMs - step.prompt_ms : (prompt?.share_ms ?? 0)) / busyMs || 0;
  }
  // A request whose last prompt step made no token decodes before its first one.
  const phasesIn = (step) =>
    state.state === "prefilling" && decodes.some((one) => holdsStep(one, step))
      ? ["decode", "prefill_wait"]
      : ADMITTED[state.state];
  return alongSteps(
    state,
    steps,
    (part, step) =>
      lessPauses(part, step, (free) =>
        split(free, ownShare(step), phasesIn(step), { step, is_estimate: step.is_estimate }),
      ),
    (gap, step) => {
      const isKnown = !state.has_hole || step?.has_successor;
      return lessPauses(gap, step, (free) => [
        { ...free, phase: isKnown ? "host" : "unexplained", step: isKnown ? step : null },
      ]);
    },
  );
}

function byOverlap(pack, request, state, runs) {
  const isStream = state.state === "streaming";
  const phases = isStream ? ["interference", "decode"] : ADMITTED.prefilling;
  const counts = (share) => (share.request_no === request.request_no) !== isStream;
  const shareOf = (run) =>
    (state.confirmed * sum(pack.shares(run).filter(counts), (share) => share.share_ms)) / lengthMs(run) || 0;
  return alongSteps(
    state,
    runs,
    (part, step) => split(part, shareOf(step), phases, { step, is_estimate: true }),
    (gap) => [{ ...gap, phase: phases[1], is_estimate: true }],
  );
}

const holdsStep = (stretch, step) =>
  stretch.step_no <= step.step_no && step.step_no < stretch.step_no + stretch.num_steps;

// Each time between two of its tokens, with the step that took most of it. One across missing steps is not known.
function gapsOf(pack, request, pieces) {
  const stretches = pack.of("stretches", request).filter((one) => one.makes_tokens);
  const made = instancesOf(request)
    .flatMap((instance) => pack.during("steps", instance, [request.start_ms, request.end_ms]))
    .filter(
      (step) =>
        stretches.some((one) => holdsStep(one, step)) && (request.status === "ok" || step.end_ms <= request.end_ms),
    )
    .sort((a, b) => a.end_ms - b.end_ms);
  const stepped = made
    .slice(1)
    .map((step, index) => ({ start_ms: made[index].end_ms, end_ms: step.end_ms, number: step.num_steps }));
  let first = 0;
  return [...stepped, ...pack.of("gaps", request)].flatMap((gap) => {
    while (pieces[first]?.end_ms <= gap.start_ms) first++;
    let beyond = first;
    while (pieces[beyond]?.start_ms < gap.end_ms) beyond++;
    const inside = pieces.slice(first, beyond);
    const gap_ms = lengthMs(gap) / (gap.number ?? 1);
    if (inside.some((piece) => piece.phase === "unexplained") && gap_ms > (request.worst_gap_ms ?? 0) + 0.002)
      return [];
    const bySteps = [
      ...Map.groupBy(
        inside.filter((piece) => piece.step),
        (piece) => piece.step,
      ),
    ];
    return [{ ...gap, gap_ms, step: largest(bySteps, ([, own]) => sum(own, lengthMs))?.[0] }];
  });
}

// Whose prompts these pieces stood behind, as [request_no, ms], the costliest first.
function culpritsOf(pack, request, pieces) {
  const costs = new Map();
  for (const piece of pieces.filter((one) => one.phase === "interference" && one.step)) {
    const others = pack.shares(piece.step).filter((share) => share.request_no !== request.request_no);
    const totalMs = sum(others, (share) => share.share_ms);
    for (const { request_no, share_ms } of totalMs ? others : []) {
      costs.set(request_no, (costs.get(request_no) ?? 0) + (Math.min(lengthMs(piece), totalMs) * share_ms) / totalMs);
    }
  }
  return [...costs].sort(([, a], [, b]) => b - a);
}
