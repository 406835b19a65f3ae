// The close-up: which short window it looks at, and what stands around its chart.

const [LONGEST_CLOSEUP_MS, CLOSEUP_STEPS, MOST_BARS] = [60_000, 40, 400];

class CloseUp {
  #subject;
  #view = null;
  #stepNo = null;
  #numMoves = 0;

  constructor(screen) {
    this.screen = screen;
  }

  // It stays where the reader moved it, until the filters or the request change.
  show() {
    const { screen } = this;
    const { picks, outline } = screen;
    const subject = [screen.filters, screen.lifeNo, picks.request];
    if (!isSame(subject, this.#subject)) [this.#subject, this.#view] = [subject, null];
    const isWanted = !outline.only || outline.only === "request" || picks.request != null || picks.step != null;
    screen.part("closeup").hidden = !isWanted;
    const inputs = [subject, picks.step, this.#numMoves, screen.width];
    return screen.update("close-up", isWanted && screen.part("picture"), inputs, async (isCurrent) => {
      const view = await this.#choose(picks, await screen.life);
      if (!view) return emptyNote("No request is in the selection.");
      if (isCurrent()) [this.#view, this.#stepNo] = [view, picks.step];
      return closeUpPage(screen, await screen.host.ofWindow(view), view, screen.lifeNo, this.#moveTo);
    });
  }

  #moveTo = (view) => {
    this.#view = view;
    this.#numMoves++;
    this.show();
  };

  async #choose(picks, life) {
    const { outline, host } = this.screen;
    const view = this.#view;
    if (picks.step != null && (!view || picks.step !== this.#stepNo)) {
      const step = await host.step(picks.step);
      const [since, until] = view?.instances.includes(step.instance) ? view.window : [];
      const isPlainToSee = step.start_ms >= since && step.end_ms <= until && 200 * lengthMs(step) > until - since;
      return isPlainToSee ? view : viewAround(outline, [step.instance], step);
    }
    if (view || !life) return view;
    const instances = instancesOf(life.request);
    const isShort = picks.request == null && picks.window && picks.window[1] - picks.window[0] <= LONGEST_CLOSEUP_MS;
    return isShort ? { instances, window: picks.window } : viewAround(outline, instances, life.worstMoment);
  }
}

// A window that shows an interval with some of what came before and after.
function viewAround(outline, instances, interval) {
  const stepMs = outline.instances[instances.at(-1)].step_ms ?? 25;
  const spanMs = Math.min(Math.max(2.5 * lengthMs(interval), CLOSEUP_STEPS * stepMs), LONGEST_CLOSEUP_MS);
  const middleMs = Math.max((interval.start_ms + interval.end_ms) / 2, interval.end_ms - spanMs / 3);
  return { instances, window: [middleMs - spanMs / 2, middleMs + spanMs / 2] };
}

async function closeUpPage(screen, pack, view, followedNo, moveTo) {
  const { outline, picks, clock } = screen;
  const { instances, window } = view;
  const isHere = (one) => overlaps(one, window) && instancesOf(one).some((id) => instances.includes(id));
  const open = pack.requests.filter((one) => one.request_id != null && isHere(one));
  const step = picks.step == null ? null : pack.step(picks.step);
  const culpritNo = step && pack.shares(step)[0]?.request_no;
  const roles = new Map([
    [followedNo, "this request"],
    [culpritNo, "longest prompt of the step"],
  ]);
  // If they are too many, those that only wait through the whole window are the first to go.
  const onlyWaits = (one) => !roles.has(one.request_no) && one.start_ms + (one.ttft_ms ?? Infinity) > window[1];
  const shown = open
    .toSorted((a, b) => roles.has(b.request_no) - roles.has(a.request_no) || onlyWaits(a) - onlyWaits(b))
    .slice(0, MOST_BARS);
  shown.sort((a, b) => a.start_ms - b.start_ms);

  const frame = new Frame(screen, window);
  const { bottomPx, phases, isThinned } = drawBars(screen, frame, pack, shown, roles, step);
  let top = bottomPx + 8;
  for (const instance of instances) top = drawSteps(screen, frame, pack, outline.instances[instance], top) + 4;
  if (step) frame.box(step, 0, top - 4, "none", { is_picked: true, label: "picked step" }, 3);

  const unheld = screen.overview.requests.filter((one) => one.request_id == null && isHere(one));
  const notes = [
    open.length > shown.length &&
      `Of ${whole(open.length)} open requests, ${MOST_BARS} are drawn; zoom in for the rest.`,
    unheld.length > 0 && `${tally(unheld)} more were open, which this report does not hold.`,
    isThinned && "The thinnest pieces are left out; zoom in to see them.",
    outline.instances[instances[0]].method !== "steps" && outline.why_inferred,
  ];
  const names = instances.map((id) => outline.instances[id].name).join(" and ");
  return [
    el("h5", null, `${counted(open.length, "request")} on ${names}, ${clock.range(window)}`),
    el("div", { class: "tk-menu" }, closeUpControls(screen, view, moveTo)),
    step && stepCard(screen, pack, step),
    el(
      "p",
      { class: "tk-legend" },
      Object.keys(outline.colours)
        .filter((one) => phases.has(one))
        .map((one) => el("span", null, phaseName(outline, one))),
    ),
    frame.boxes.length ? await frame.draw("close-up", top) : emptyNote("Nothing that is held here ran in this time."),
    hint(notes.filter(Boolean).join(" ")),
  ];
}

function closeUpControls({ outline }, { instances, window: [since, until] }, moveTo) {
  const move = (label, shift, growth) => {
    const [middleMs, halfMs] = [(since + until) / 2 + shift * (until - since), (growth * (until - since)) / 2];
    const window = [middleMs - halfMs, middleMs + halfMs];
    const disabled =
      halfMs > LONGEST_CLOSEUP_MS || halfMs < 1 || window[0] > outline.domain_ms[1] || window[1] < outline.domain_ms[0];
    return button(label, () => moveTo({ instances, window }), { disabled });
  };
  const all = Object.values(outline.instances).map((one) => [one.id, one.name]);
  return [
    move("Earlier", -0.5, 1),
    move("Later", 0.5, 1),
    move("Zoom in", 0, 0.5),
    move("Zoom out", 0, 2),
    all.length > instances.length &&
      menu("Instance", all, instances[0], (id) => moveTo({ instances: [id], window: [since, until] })),
  ];
}
