// The run in clock time: incidents, a heat map of one latency against its target, and a lane for each instance.

const METRICS = {
  ttft: { of: (one) => one.ttft_ms, target: "ttft" },
  tpot: { of: (one) => one.tpot_ms, target: "tpot" },
  worst_gap: { of: (one) => one.worst_gap_ms, target: "itl" },
  e2e: { of: (one) => (one.status === "ok" ? lengthMs(one) : null) },
};
const [CALM, TROUBLE, SERVED] = ["#3d8fd1", "#D55E00", "#7C8BA1"];
const [INCIDENTS_PX, HEAT_PX, HEAT_ROWS, LANE_PX, CELL_PX] = [16, 72, 12, 13, 7];
const MOST_LANES = 6;

async function drawTimeline(screen, domain, metric) {
  const frame = new Frame(screen, domain);
  const numColumns = Math.max(Math.floor(frame.plotPx / CELL_PX), 1);
  const cellMs = (frame.untilMs - frame.sinceMs) / numColumns;
  const columnOf = (one) => Math.min(Math.floor((one.start_ms - frame.sinceMs) / cellMs), numColumns - 1);
  const cell = (column) => ({
    start_ms: frame.sinceMs + column * cellMs,
    end_ms: frame.sinceMs + (column + 1) * cellMs,
  });
  const byColumn = (requests) => [...Map.groupBy(requests, columnOf)].map(([column, own]) => [cell(column), own]);
  const arrivals = (filters) =>
    chosenRequests(screen.outline, screen.overview.requests, {
      ...filtersOf(screen.picks),
      window: null,
      ...filters,
    }).filter((one) => one.start_ms >= domain[0] && one.start_ms <= domain[1]);

  markIncidents(screen, frame);
  drawHeat(screen, frame, byColumn, arrivals({}), metric);
  const bottomPx = drawLanes(screen, frame, byColumn, arrivals({ instance: null }), INCIDENTS_PX + HEAT_PX + 5);
  return { frame, place: await frame.draw("timeline", bottomPx) };
}

function markIncidents({ outline, clock }, frame) {
  const shown = outline.incidents.filter((one) => overlaps(one, [frame.sinceMs, frame.untilMs]));
  frame.rowName(6, shown.length ? "incidents" : "no incident");
  const named = [];
  for (const one of shown) {
    const [cause, window] = [outline.causes[one.cause][0], [one.start_ms, one.end_ms]];
    const label = `Incident: ${cause} on ${one.where}, ${clock.range(window)}`;
    const action = windowAction(window);
    frame.box(one, 1, 11, TROUBLE, { action, label, tip: label }, 6);
    // Its name goes beside it, where no other is in the way.
    const needMs = (7 * cause.length + 14) * frame.pixelMs;
    const rightMs = Math.max(one.end_ms, one.start_ms + 6 * frame.pixelMs);
    const sides = [
      [rightMs, "left", [rightMs, rightMs + needMs]],
      [one.start_ms, "right", [one.start_ms - needMs, one.start_ms]],
    ];
    const isFree = ([, , room]) =>
      room[0] >= frame.sinceMs &&
      room[1] <= frame.untilMs &&
      ![...shown, ...named].some((other) => other !== one && overlaps(other, room));
    const [atMs, align, room] = sides.find(isFree) ?? [];
    if (!room) continue;
    frame.text(atMs, 6, cause, align, { is_bold: true, tip: label, action, is_for_pointer: true });
    named.push({ start_ms: room[0], end_ms: room[1] });
  }
}

function drawHeat(screen, frame, byColumn, requests, metric) {
  const { of, target } = METRICS[metric];
  const [words, targetMs] = [screen.outline.metrics[metric][0], screen.outline.targets[target]];
  const known = requests.filter((one) => of(one) != null);
  if (!known.length) return frame.text(frame.sinceMs, INCIDENTS_PX + HEAT_PX / 2, `${words}: no request here has one.`);
  const logOf = (ms) => Math.log10(Math.max(ms, 0.01));
  const logs = [...known.map((one) => logOf(of(one))), ...(targetMs ? [logOf(targetMs)] : [])];
  const [least, most] = [logs.reduce((a, b) => Math.min(a, b)), logs.reduce((a, b) => Math.max(a, b))];
  // At least a factor of ten, so that steady latency looks steady. The target is always an edge between two rows.
  const rowSize = Math.max(most - least, 1) / (HEAT_ROWS - 2);
  const edge = targetMs ? logOf(targetMs) : least;
  const low = edge - rowSize * (Math.floor((edge - least) / rowSize) + 1);
  const yOf = (log) => INCIDENTS_PX + HEAT_PX * (1 - (log - low) / rowSize / HEAT_ROWS);
  const rowOf = (one) => clamp(Math.ceil((logOf(of(one)) - low) / rowSize - 1e-9) - 1, 0, HEAT_ROWS - 1);
  const cells = byColumn(known).flatMap(([cell, own]) =>
    [...Map.groupBy(own, rowOf)].map(([row, ones]) => [cell, row, ones]),
  );
  const fullest = Math.max(...cells.map(([, , own]) => sum(own, (one) => one.weight)));
  for (const [cell, row, own] of cells) {
    const [from, to] = [low + row * rowSize, low + (row + 1) * rowSize];
    const tip = {
      arrived: screen.clock.range([cell.start_ms, cell.end_ms]),
      [words]: `${duration(10 ** from)} to ${duration(10 ** to)}`,
      requests: tally(own),
    };
    const opacity = 0.3 + (0.7 * Math.log(sum(own, (one) => one.weight))) / Math.log(fullest + 1);
    frame.box(cell, yOf(to), yOf(from), targetMs && of(own[0]) > targetMs ? TROUBLE : CALM, {
      opacity,
      tip,
      ...clickOn(screen, cell),
    });
  }
  const perDecade = rowSize * HEAT_ROWS < 2.2 ? [1, 3] : [1];
  let lastPx = Infinity;
  for (let power = Math.floor(low); power <= low + rowSize * HEAT_ROWS; power++) {
    for (const ms of perDecade.map((digit) => digit * 10 ** power)) {
      const top = yOf(Math.log10(ms));
      if (lastPx - top < 13 || top < INCIDENTS_PX + 3 || top > INCIDENTS_PX + HEAT_PX - 3) continue;
      frame.across((lastPx = top), "#8883");
      frame.rowName(top, roundDuration(ms));
    }
  }
  if (!targetMs) return;
  frame.across(yOf(edge), "currentColor", true);
  frame.text(frame.untilMs, yOf(edge) - 6, "target", "left");
  frame.text(frame.untilMs, yOf(edge) + 7, roundDuration(targetMs), "left");
}

// The instances that lost most have lanes of their own, and the rest share one.
function drawLanes(screen, frame, byColumn, requests, topPx) {
  const { outline, picks, clock } = screen;
  const ranked = Object.values(outline.instances).sort(
    (a, b) => (b.id === picks.instance) - (a.id === picks.instance) || a.rank - b.rank,
  );
  const others = ranked.length > MOST_LANES ? ranked.splice(MOST_LANES - 1) : [];
  const lanes = ranked
    .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }))
    .map((one) => ({
      name: one.name,
      ids: new Set([one.id]),
      more: { action: `instance:${one.id}`, is_bold: one.id === picks.instance, tip: `Show only ${one.name}` },
    }));
  if (others.length) lanes.push({ name: counted(others.length, "other"), ids: new Set(others.map((one) => one.id)) });
  lanes.forEach(({ name, ids, more }, index) => {
    const top = topPx + index * LANE_PX;
    frame.rowName(top + LANE_PX / 2 - 1, name, more);
    for (const [cell, own] of byColumn(requests.filter((one) => ids.has(one.instance) || ids.has(one.last_instance)))) {
      const hurt = own.filter((one) => one.is_hurt && ids.has(hurtOn(one)));
      const share = sum(hurt, (one) => one.weight) / sum(own, (one) => one.weight);
      const tip = {
        instance: name,
        arrived: clock.range([cell.start_ms, cell.end_ms]),
        requests: tally(own),
        hurt: tally(hurt),
      };
      frame.box(cell, top, top + LANE_PX - 3, share ? TROUBLE : SERVED, {
        opacity: 0.22 + 0.78 * share,
        tip,
        ...clickOn(screen, cell),
      });
    }
  });
  return topPx + lanes.length * LANE_PX;
}

// A cell picks the incident that it lies in, or else the time around it. Keys have the timeline's own window for that.
function clickOn({ outline }, cell) {
  const incident = outline.incidents.find((one) => overlaps(one, [cell.start_ms, cell.end_ms]));
  const marginMs = 2 * lengthMs(cell);
  const window = incident ? [incident.start_ms, incident.end_ms] : [cell.start_ms - marginMs, cell.end_ms + marginMs];
  return { action: windowAction(window), is_for_pointer: true };
}

// A count, marked as an estimate if some of these stand for others.
function tally(requests) {
  return (requests.some((one) => one.weight > 1) ? "~" : "") + whole(sum(requests, (one) => one.weight));
}
