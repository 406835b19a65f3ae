// The close-up's chart: every request as a bar coloured by phase, above the steps that they shared.

const MOST_PIECES = 8000;
const [BARS_PX, NAMED_BAR_PX, STEPS_PX] = [400, 14, 34];

function drawBars({ outline }, frame, pack, requests, roles, step) {
  const rowPx = clamp(Math.floor(BARS_PX / requests.length), 1, NAMED_BAR_PX + 2);
  const mostPieces = Math.floor(MOST_PIECES / requests.length);
  let [top, isThinned] = [2, false];
  const phases = new Set();
  for (const request of requests) {
    const role = roles.get(request.request_no);
    const heightPx = role ? Math.max(rowPx, NAMED_BAR_PX) : rowPx;
    const bottom = top + heightPx - (heightPx > 3 ? 1 : 0);
    const open = `request:${request.request_no}`;
    if (heightPx >= 11)
      frame.rowName(top + heightPx / 2 - 1, request.request_id, {
        action: open,
        is_bold: Boolean(role),
        tip: role ? `${request.request_id}: ${role}` : request.request_id,
      });
    const pieces = joinAlike(phasesOf(outline, pack, request, [frame.sinceMs, frame.untilMs]), frame.pixelMs);
    // Decoding is the ground on which a stream's other pieces are drawn.
    const decoding = pieces.filter((piece) => piece.phase === "decode");
    const ground = decoding.length
      ? [{ phase: "decode", start_ms: decoding[0].start_ms, end_ms: decoding.at(-1).end_ms }]
      : [];
    const others = pieces.filter((piece) => piece.phase !== "decode").sort((a, b) => lengthMs(b) - lengthMs(a));
    isThinned ||= others.length > mostPieces;
    for (const piece of [...ground, ...others.slice(0, mostPieces)]) {
      const words = outline.phases[piece.phase][0];
      const time = ground.includes(piece)
        ? {}
        : { "in view": (piece.is_estimate ? "~" : "") + duration(lengthMs(piece)) };
      const more = {
        action: stepAction(piece.step) ?? open,
        tip: { request: request.request_id, phase: words, ...time },
        label: `${request.request_id}: ${words}`,
      };
      const is_picked =
        Boolean(role) &&
        piece.phase === "prefill" &&
        step != null &&
        overlaps(piece, [step.start_ms + 0.002, step.end_ms - 0.002]);
      frame.box(piece, top, bottom, outline.colours[piece.phase], {
        ...more,
        is_estimate: piece.is_estimate,
        is_picked,
      });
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
    const isBreath =
      piece.phase === "host" && (lengthMs(piece) < pixelMs || lengthMs(piece) < lengthMs(piece.step ?? piece) / 4);
    if (
      last &&
      (isBreath || (last.phase === piece.phase && (piece.phase === "decode" || lengthMs(piece) < 4 * pixelMs)))
    )
      last.end_ms = piece.end_ms;
    else joined.push({ ...piece });
  }
  return joined;
}

// A box for each step, or for each few where they are thin. Prompts fill as much of its height as they took of its time.
function drawSteps({ outline }, frame, pack, engine, top) {
  const hasBatches = pack.where("batches", "instance", engine.id).length > 0;
  const hasSteps = engine.method === "steps" || hasBatches;
  const window = [frame.sinceMs, frame.untilMs];
  const bottom = top + STEPS_PX;
  const tip = hasSteps ? "Green is decoding, and blue is prompts." : "When prompts seem to have run.";
  frame.rowName(top + STEPS_PX / 2, hasSteps ? `${engine.pool ?? "engine"} steps` : "prompts, inferred", {
    is_bold: true,
    tip,
  });
  for (const group of visibleGroups(
    pack.during(hasBatches ? "batches" : "steps", engine.id, window),
    4 * frame.pixelMs,
  )) {
    const longest = largest(group, (step) => lengthMs(step) / step.num_steps);
    const cutPx = top + STEPS_PX * (sum(group, (step) => step.prompt_ms) / sum(group, lengthMs) || 0);
    const extent = { start_ms: group[0].start_ms, end_ms: group.at(-1).end_ms - 0.6 * frame.pixelMs };
    const label = stepInWords(longest);
    const more = {
      action: stepAction(longest),
      label,
      tip: group.length > 1 ? `The longest of ${group.length} here: ${label}` : label,
    };
    if (cutPx > top)
      frame.box(extent, top, cutPx, outline.colours.prefill, { ...more, is_estimate: longest.is_estimate }, 1);
    if (hasSteps && cutPx < bottom) frame.box(extent, cutPx, bottom, outline.colours.decode, more, 1);
  }
  for (const pause of pack.during("pauses", engine.id, window)) {
    frame.box(pause, top, bottom, outline.colours.host, {
      tip: `Paused for ${duration(lengthMs(pause))} (${pause.reason})`,
    });
  }
  return bottom;
}
