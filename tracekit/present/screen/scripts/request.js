// Step 1: one request's story, its ledger, its phases in time and its gaps.

const WORTH_TELLING_SHARE = 0.01;
const [MOST_TOLD, MOST_LABELS_TOLD] = [3, 8];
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
    .map(([phase, entries]) => ({ phase, ms: sum(entries, (one) => one.booked_ms), is_estimate: entries.some((one) => one.is_estimate) }))
    .sort((a, b) => b.ms - a.ms);
  const booked = plainTable(
    ["phase", "time", "share"],
    ledger.map((one) => [phaseName(outline, one.phase), (one.is_estimate ? "~" : "") + duration(one.ms), percent(one.ms / lengthMs(request))]),
  );
  const why = picks.request != null ? "" : `The worst served ${isNarrowed(picks) ? "in the selection" : "of all"}. `;
  const address = host.addressOf && [" ", el("a", { href: host.addressOf(request) }, "Link to this request")];
  return [
    el("h4", { tabindex: -1 }, `Request ${request.request_id}`),
    hint(why, `Trace ${request.trace_id}, span ${request.span_id}.`, address),
    el("div", { class: "tk-columns" }, el("ul", { class: "tk-story" }, story(screen, life).map((line) => el("li", null, line))), booked),
    life.pieces.length ? await drawLife(screen, life) : emptyNote("It took no time at all."),
  ];
}

function plainTable(headers, rows, numLeft = 1) {
  const line = (name) => (cells) => el("tr", null, cells.map((cell, index) => el(name, { class: index < numLeft && "tk-left" }, cell)));
  return el("div", { class: "tk-scroll" }, el("table", { class: "tk-table" }, line("th")(headers), rows.map(line("td"))));
}

function story({ outline, clock }, { request, pack, pieces, worstGap }) {
  const about = (isEstimate) => (isEstimate ? "about " : "");
  const notable = (entries, measure) =>
    entries.filter((one) => measure(one) >= WORTH_TELLING_SHARE * sum(entries, measure)).sort((a, b) => measure(b) - measure(a));
  const stage = (name) =>
    listed(notable(pack.of("ledger", request).filter((one) => one.stage === name), (one) => one.booked_ms)
      .map((one) => `${about(one.is_estimate)}${duration(one.booked_ms)} ${outline.phase_clauses[one.phase]}`));
  const sender = (number) => {
    const other = pack.request(number);
    const who = outline.group_labels[0] && other && labelReader(outline, outline.group_labels[0])(other);
    const facts = [other?.input_tokens != null && counted(other.input_tokens, "token"), who && `${outline.group_labels[0]}=${who}`].filter(Boolean);
    return [requestLink(other), facts.length > 0 && ` (${facts.join(", ")})`];
  };
  const [first, later] = instancesOf(request).map((id) => outline.instances[id]);
  const labels = outline.label_names.map((name, index) => [name, request[`label_${index}`]]).filter(([, value]) => value != null);
  const waits = pack.of("queue_reasons", request);
  const isQueueEstimated = pack.of("ledger", request).some((one) => one.phase === "queue" && one.is_estimate);
  const reasons = notable(waits, (one) => one.waited_ms).map((one) => `${duration(one.waited_ms)} ${outline.queue_reasons[one.reason] ?? `for a reason of the engine's own (${one.reason})`}`);
  const inGap = worstGap && pieces.filter((piece) => piece.end_ms > worstGap.start_ms && piece.start_ms < worstGap.end_ms);
  const [culprit] = culpritsOf(pack, request, inGap ?? pieces);
  const gapWords = `Its worst gap was ${duration(request.worst_gap_ms)}`;
  const evictions = pack.of("preemptions", request);
  const displacer = (one) => (one.by_request == null ? "" : one.by_request === request.request_no ? " by its own growth" : [" by ", requestLink(pack.request(one.by_request))]);
  const harms = [
    request.stalled_ms > 0 && `stalled other streams by about ${duration(request.stalled_ms)}`,
    request.delayed_ms > 0 && `kept queued requests waiting for about ${duration(request.delayed_ms)}`,
  ].filter(Boolean);
  return [
    request.is_hurt && el("b", null,
      request.has_missed && request.status === "ok" && "It missed a target. ",
      request.lost_ms > 0 && [`It lost about ${duration(request.lost_ms)} to: `, term(outline.causes[request.cause]), "."],
    ),
    [
      `It arrived${first.method === "client" ? "" : ` on ${first.name}`} at ${clock.time(request.start_ms, 1)} ${clock.zone}, with `,
      request.input_tokens == null ? "a prompt of unknown length" : counted(request.input_tokens, "prompt token"),
      request.cached_tokens > 0 && `, ${whole(request.cached_tokens)} of them cached`,
      later ? `, and went on to ${later.name}.` : ".",
      request.remote_tokens > 0 && ` A KV connector supplied ${counted(request.remote_tokens, "token")}.`,
      request.lost_tokens > 0 && ` The cache could have supplied ${whole(request.lost_tokens)} more (${request.miss_reason}).`,
    ],
    labels.length > 0 && ["It had ", listed(labels.slice(0, MOST_LABELS_TOLD).map(([name, value]) => link(labelAction(name, value), `${name}=${value}`))), "."],
    reasons.length > 0 && [`It queued for ${about(isQueueEstimated)}${duration(sum(waits, (one) => one.waited_ms))}: `, listed(reasons), "."],
    request.ttft_ms != null
      ? [`Its first token came after ${duration(request.ttft_ms)}: `, stage("ttft"), "."]
      : request.output_tokens > 0 && "The time of its first token is not in the trace.",
    request.tpot_ms != null && [`It streamed ${counted(request.output_tokens - 1, "more token")}, ${duration(request.tpot_ms)} apart on average: `, stage("stream"), "."],
    request.worst_gap_ms != null
      ? [worstGap?.step ? link(stepAction(worstGap.step), gapWords) : gapWords, culprit && [`; about ${duration(culprit[1])} of it was the prompt of `, sender(culprit[0])], "."]
      : culprit && [`Single gaps are not recorded. The prompt that cost it most, about ${duration(culprit[1])}, was that of `, sender(culprit[0]), "."],
    ...evictions.slice(0, MOST_TOLD).map((one) => [
      "It was preempted", displacer(one), ` for ${duration(lengthMs(one))}`, one.discarded_tokens > 0 && `, losing the KV of ${counted(one.discarded_tokens, "token")}`, ".",
    ]),
    evictions.length > MOST_TOLD && `It was preempted ${counted(evictions.length - MOST_TOLD, "more time")}.`,
    `${request.status === "unfinished" ? "It was still open" : `It ended (${request.status})`} after ${duration(lengthMs(request))}.`,
    request.client_status && first.method !== "client" &&
      `Its client saw ${request.client_ttft_ms == null ? "no token" : `a first token after ${duration(request.client_ttft_ms)}`}, and an end (${request.client_status}) after ${duration(request.client_e2e_ms)}.`,
    harms.length > 0 && ["In all, its prompt ", listed(harms), "."],
  ].filter((line) => line && line.textContent !== "");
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
      const more = { tip, is_estimate, action: stepAction(largest(group, lengthMs).step), label: `${words} for ${tip.time}` };
      frame.box({ start_ms: group[0].start_ms, end_ms: group[0].start_ms + ms }, top, top + 15, outline.colours[phase], more, 1);
    }
    top += PHASE_LANE_PX;
  }
  if (gaps.length) {
    const tallestMs = largest(gaps, (gap) => gap.gap_ms).gap_ms;
    const bottom = (top += GAPS_PX + 12);
    frame.rowName(bottom - GAPS_PX, duration(tallestMs));
    frame.rowName(bottom - GAPS_PX / 2, "its gaps", { tip: "Each time between two of its tokens, as wide and as tall as it lasted." });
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
  const how = !gaps.length ? "" : `${isThinned ? `Its ${whole(gaps.length)} longest gaps are drawn. ` : ""}Click a gap to see what filled it.`;
  return [el("h5", null, "Its life, phase by phase", el("span", null, how)), await frame.draw("life", top)];
}
