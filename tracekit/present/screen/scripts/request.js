// Step 1: one request's story, its ledger, its phases in time and its gaps.

const [PHASE_LANE_PX, GAPS_PX] = [20, 80];

class Life {
  constructor(outline, pack, number) {
    this.pack = pack;
    this.request = pack.request(number);
    this.pieces = phasesOf(outline, pack, this.request);
    this.gaps = gapsOf(pack, this.request, this.pieces);
    this.worstGap = largest(this.gaps, (gap) => gap.gap_ms);
  }

  // The longest that it stood still, which is where a close-up looks first.
  get worstMoment() {
    const waits = this.pieces.filter((piece) => !["decode", "delivery"].includes(piece.phase));
    const gap = this.worstGap && { ...this.worstGap, start_ms: this.worstGap.end_ms - this.worstGap.gap_ms };
    return largest(gap ? [gap, ...waits] : waits, lengthMs) ?? this.request;
  }
}

const phaseName = (outline, phase) => [swatch(outline.colours[phase]), term(outline.phases[phase])];
const stepAction = (step) => step && `step:${step.step_no}`;

async function requestPage(screen, life) {
  const { outline, picks, host } = screen;
  const { request, pack } = life;
  const ledger = [...Map.groupBy(pack.of("ledger", request), (entry) => entry.phase)]
    .map(([phase, entries]) => ({
      phase,
      ms: sum(entries, (one) => one.booked_ms),
      is_estimate: entries.some((one) => one.is_estimate),
    }))
    .sort((a, b) => b.ms - a.ms);
  const booked = plainTable(
    ["phase", "time", "share"],
    ledger.map((one) => [
      phaseName(outline, one.phase),
      (one.is_estimate ? "~" : "") + duration(one.ms),
      percent(one.ms / lengthMs(request)),
    ]),
  );
  const why = picks.request != null ? "" : `The worst served ${isNarrowed(picks) ? "in the selection" : "of all"}. `;
  const address = host.addressOf && [" ", el("a", { href: host.addressOf(request) }, "Link to this request")];
  return [
    el("h4", { tabindex: -1 }, `Request ${request.request_id}`),
    hint(why, `Trace ${request.trace_id}, span ${request.span_id}.`, address),
    el(
      "div",
      { class: "tk-columns" },
      el(
        "ul",
        { class: "tk-story" },
        story(screen, life).map((line) => el("li", null, line)),
      ),
      booked,
    ),
    life.pieces.length ? await drawLife(screen, life) : emptyNote("It took no time at all."),
  ];
}

function plainTable(headers, rows, numLeft = 1) {
  const line = (name) => (cells) =>
    el(
      "tr",
      null,
      cells.map((cell, index) => el(name, { class: index < numLeft && "tk-left" }, cell)),
    );
  return el(
    "div",
    { class: "tk-scroll" },
    el("table", { class: "tk-table" }, line("th")(headers), rows.map(line("td"))),
  );
}

async function drawLife(screen, { request, pieces, gaps }) {
  const { outline, picks } = screen;
  const frame = new Frame(screen, [request.start_ms, request.end_ms], request.start_ms);
  const byPhase = Map.groupBy(pieces, (piece) => piece.phase);
  let top = 16;
  for (const phase of Object.keys(outline.colours).filter((one) => byPhase.has(one))) {
    const [words, meaning] = outline.phases[phase];
    // Pieces too thin to see are merged into one of their total length.
    const merged = visibleGroups(byPhase.get(phase), 5 * frame.pixelMs).map((group) => [group, sum(group, lengthMs)]);
    const shown = merged.filter(([, ms]) => phase !== "host" || ms > frame.pixelMs);
    if (!shown.length) continue;
    frame.rowName(top + 8, words, { tip: meaning });
    for (const [group, ms] of shown) {
      const is_estimate = group.some((piece) => piece.is_estimate);
      const tip = { phase: words, meaning, time: (is_estimate ? "~" : "") + duration(ms) };
      const more = {
        tip,
        is_estimate,
        action: stepAction(largest(group, lengthMs).step),
        label: `${words} for ${tip.time}`,
      };
      frame.box(
        { start_ms: group[0].start_ms, end_ms: group[0].start_ms + ms },
        top,
        top + 15,
        outline.colours[phase],
        more,
        1,
      );
    }
    top += PHASE_LANE_PX;
  }
  if (gaps.length) {
    const tallestMs = largest(gaps, (gap) => gap.gap_ms).gap_ms;
    const bottom = (top += GAPS_PX + 12);
    frame.rowName(bottom - GAPS_PX, duration(tallestMs));
    frame.rowName(bottom - GAPS_PX / 2, "its gaps", {
      tip: "Each time between two of its tokens, as wide and as tall as it lasted.",
    });
    frame.across(bottom - GAPS_PX, "#8883");
    for (const group of visibleGroups(gaps, 4 * frame.pixelMs)) {
      const gap = largest(group, (one) => one.gap_ms);
      const label = `gap of ${duration(gap.gap_ms)}`;
      const is_picked = picks.step != null && gap.step?.step_no === picks.step;
      const more = { label, tip: label, action: stepAction(gap.step), is_picked, opacity: 0.75 };
      const extent = { start_ms: group[0].start_ms, end_ms: group.at(-1).end_ms - 0.7 * frame.pixelMs };
      frame.box(extent, bottom - Math.max((GAPS_PX * gap.gap_ms) / tallestMs || 0, 2), bottom, SERVED, more, 2);
    }
  }
  if (request.ttft_ms != null) {
    const atMs = request.start_ms + request.ttft_ms;
    frame.down(atMs, 2, top);
    frame.text(atMs, 6, "first token", request.ttft_ms > lengthMs(request) / 2 ? "right" : "left");
  }
  const isThinned = gaps.length < request.output_tokens - 1 && outline.instances[request.instance].method !== "steps";
  const how = !gaps.length
    ? ""
    : `${isThinned ? `Its ${whole(gaps.length)} longest gaps are drawn. ` : ""}Click a gap to see what filled it.`;
  const title = el("h5", null, "Its life, phase by phase", el("span", null, how));
  return el("div", { class: "tk-figure" }, title, await frame.draw("life", top));
}
