// Keeps the parts of the screen in step with the picks.
//
// A host is a report or a notebook. It has `outline`, `vega`, `pack` and `isLive`; `remember(picks)`; and these, which
// may answer late: `ofRequest(number)`, `ofWindow(view)`, `step(number)`, `view(picks)`, `findings(picks)`, `find(id)`.

const SLOW_MS = 400;
const PLACES = { request: ".tk-life h4", step: ".tk-step", view: ".tk-steps h2" };

class Screen {
  #keys = new Map();
  #views = new Map();
  #closeView = null;
  searched = "";

  constructor(root, host, picks) {
    Object.assign(this, { root, host, outline: host.outline, clock: new Clock(host.outline.clock), width: root.clientWidth || NARROW_PX });
    this.picks = { ...NO_PICKS, view: host.outline.only ?? "request", ...picks };
    this.metric = this.outline.first_metric;
    this.ready = this.#start();
  }

  part = (name) => this.root.querySelector(`.tk-${name}`);

  async #start() {
    this.overview = await unpack(this.host.pack);
    this.brush = new Brush(this);
    this.tables = this.part("tables") && new Tables(this, this.part("tables"));
    this.#buildBar();
    this.root.addEventListener("click", (event) => {
      const action = event.target.closest("[data-action]")?.dataset.action;
      if (action && !event.target.closest(".tk-page")) this.act(action);
      if (event.target.matches(".tk-copy")) copyCommand(event.target);
    });
    let timer;
    this.watcher = new ResizeObserver(() => {
      this.root.style.setProperty("--bar", `${this.part("bar").offsetHeight + 10}px`);
      clearTimeout(timer);
      timer = setTimeout(() => this.root.clientWidth && ((this.width = this.root.clientWidth), this.show()), RESIZE_SETTLE_MS);
    });
    [this.root, this.part("bar")].forEach((one) => this.watcher.observe(one));
    this.root.classList.add("tk-started");
    await this.show();
  }

  takeDown() {
    this.watcher?.disconnect();
    this.#views.forEach((view) => view.finalize());
  }

  keep(name, view) {
    this.#views.get(name)?.finalize();
    this.#views.set(name, view);
  }

  act = async (action) => {
    const kind = action.split(":")[0];
    if (kind === "unscope") return this.host.unscope(action.slice(kind.length + 1));
    if (kind === "cohort" && !this.host.isLive) this.tables.open("Requests");
    await this.pick(changeOf(action, this.picks));
    this.reveal(kind === "cohort" && !this.host.isLive ? ".tk-tables h2" : PLACES[kind], kind === "step" ? "nearest" : "start");
  };

  pick(change) {
    this.picks = { ...this.picks, ...change };
    this.host.remember(this.picks);
    return this.show();
  }

  reveal(selector, block = "start") {
    const target = selector && this.root.querySelector(selector);
    if (!target) return;
    const area = target.matches(".tk-step") ? this.part("closeup") : target;
    area.scrollIntoView({ block });
    if (!target.contains(document.activeElement)) target.focus({ preventScroll: true });
  }

  // Redoes a part only if what it depends on has changed. A late answer to an old question is dropped.
  #update(name, place, inputs, build) {
    const key = JSON.stringify(inputs);
    if (!place || this.#keys.get(name)?.key === key) return this.#keys.get(name)?.done;
    const entry = { key };
    const isCurrent = () => this.#keys.get(name) === entry;
    this.#keys.set(name, entry);
    const timer = setTimeout(() => isCurrent() && place.setAttribute("aria-busy", true), SLOW_MS);
    entry.done = (async () => build(isCurrent))()
      .catch((error) => emptyNote(error.message))
      .then((children) => {
        clearTimeout(timer);
        if (!isCurrent()) return;
        place.removeAttribute("aria-busy");
        if (children !== undefined) fill(place, children);
      });
    return entry.done;
  }

  show() {
    const { picks, width, outline } = this;
    const filters = filtersOf(picks);
    if (!isSame(filters, this.filters)) {
      this.filters = filters;
      this.chosen = chosenRequests(outline, this.overview.requests, filters);
      this.worst = largest(this.chosen.filter((one) => one.request_id != null), (one) => -one.rank);
    }
    const number = picks.request ?? this.worst?.request_no;
    if (number !== this.lifeNo || !this.life) {
      this.lifeNo = number;
      this.life = number == null ? Promise.resolve(null) : this.host.ofRequest(number).then((pack) => new Life(outline, pack, number));
    }
    this.#showMenu();
    this.brush.show(picks.window);
    const isPicked = picks.request != null || picks.step != null;
    this.part("closeup").hidden = Boolean(outline.only) && outline.only !== "request" && !isPicked;
    const isLifeShown = !outline.only || picks.view === "request";
    return Promise.all([
      this.#update("chips", this.part("chips"), [filters, picks.request, this.zoom, this.metric], () => this.#chips()),
      this.#update("timeline", !outline.only && this.part("time"), [{ ...filters, window: this.zoom }, this.metric, width], async (isCurrent) => {
        const drawn = await drawTimeline(this, this.zoom ?? outline.domain_ms, this.metric);
        if (isCurrent()) this.brush.over(drawn);
      }),
      this.#update("selection", this.part("selection"), [filters], () => selectionCard(this)),
      this.#update("findings", this.part("followed"), [filters, picks.follows], (isCurrent) => this.#findings(isCurrent)),
      this.#update("tables", this.part("tables"), [filters, this.searched], () => this.tables.show()),
      this.#update("life", isLifeShown && this.part("life"), [number, picks.request, picks.step, isNarrowed(picks), width], async () => {
        const life = await this.life;
        return life ? requestPage(this, life) : emptyNote("No request is in the selection.");
      }),
      this.#showView(outline.only ?? picks.view),
      this.#showCloseUp(),
    ]);
  }

  // Closed steps are drawn while the reader reads, so that they open at once, and are there for printing.
  async drawAhead() {
    for (const pane of this.root.querySelectorAll("[data-view]")) {
      if (this.root.isConnected) await this.#showView(pane.dataset.view);
    }
  }

  #showView(name) {
    const pane = this.root.querySelector(`[data-view="${name}"]`);
    const picks = { ...this.picks, view: name, step: null, follows: null, ...(this.host.isLive ? {} : { request: name === "request" ? this.picks.request : null }) };
    return this.#update(`view ${name}`, pane.querySelector(".tk-note"), [picks], async (isCurrent) => {
      const { content, isWholeRun } = await this.host.view(picks);
      const page = el("div");
      const isStale = isWholeRun && (isNarrowed(picks) || picks.request != null);
      const takeDown = await showPanel(page, isStale && name === "request" ? { html: "", specs: [] } : content, () => this.host.vega, this.act, this.width);
      if (!isCurrent()) return takeDown();
      this.keep(`view ${name}`, { finalize: takeDown });
      fill(pane.querySelector(".tk-page"), page);
      if (name === "cohorts" && this.host.isLive) {
        return menu("Colour by", this.outline.cohort_metrics.map((one) => [one, one]), picks.cohort_metric, (one) => this.pick({ cohort_metric: one }));
      }
      return isStale && name !== "request" ? [emptyNote("This shows the whole run: a report narrows it only to a main incident. Use the notebook, or make a report of the selection."), commandFor(this)] : null;
    });
  }

  #showCloseUp() {
    const { picks, outline } = this;
    const subject = [this.filters, this.lifeNo];
    if (!isSame(subject, this.closeSubject)) [this.closeSubject, this.#closeView] = [subject, null];
    const moveTo = (view) => ((this.#closeView = view), (this.moves = (this.moves ?? 0) + 1), this.#showCloseUp());
    const place = !this.part("closeup").hidden && this.part("picture");
    return this.#update("close-up", place, [subject, picks.step, this.moves, this.width], async (isCurrent) => {
      const life = await this.life;
      let view = this.#closeView;
      if (picks.step != null && (!view || picks.step !== this.closeStep)) {
        const step = await this.host.step(picks.step);
        const isInView = view?.instances.includes(step.instance) && step.start_ms >= view.window[0] && step.end_ms <= view.window[1];
        const isLost = isInView && lengthMs(step) < (view.window[1] - view.window[0]) / 200;
        if (!isInView || isLost) view = viewAround(outline, [step.instance], step);
      }
      if (!view && !life) return emptyNote("No request is in the selection.");
      const isShort = picks.request == null && picks.window && picks.window[1] - picks.window[0] <= LONGEST_CLOSEUP_MS;
      view ??= isShort ? { instances: instancesOf(life.request), window: picks.window } : viewAround(outline, instancesOf(life.request), life.worstMoment);
      if (isCurrent()) [this.#closeView, this.closeStep] = [view, picks.step];
      return closeUp(this, await this.host.ofWindow(view), view, this.lifeNo, moveTo);
    });
  }

  async #findings(isCurrent) {
    const whole = this.part("cards");
    markCardsOutside(this, whole);
    whole.hidden = false;
    if (!isNarrowed(this.picks)) return null;
    const html = await this.host.findings(this.picks);
    if (!html) return [hint("These findings are of the whole run."), !this.host.isLive && el("details", null, el("summary", null, "Diagnose the selection alone"), commandFor(this))];
    whole.hidden = isCurrent() || whole.hidden;
    return Object.assign(el("div"), { innerHTML: html });
  }

  #showMenu() {
    for (const item of this.root.querySelectorAll('.tk-steps .tk-menu > [data-action^="view:"]')) {
      item.setAttribute("aria-pressed", item.dataset.action === `view:${this.picks.view}`);
    }
    for (const pane of this.root.querySelectorAll("[data-view]")) {
      pane.classList.toggle("tk-closed", ![this.picks.view, this.outline.only].includes(pane.dataset.view));
    }
  }

  #chips() {
    const { picks, outline } = this;
    const chip = (text, more) => el("button", { class: "tk-chip", title: "Remove this filter", "aria-label": `Remove ${text}`, ...more }, shortened(text, 60), " ✕");
    const chips = filterChips(this).map(([text, action]) => chip(text, { "data-action": action }));
    if (picks.request != null) {
      const id = this.overview.request(picks.request)?.request_id;
      chips.push(chip(id == null ? "one request" : `request ${id}`, { onclick: () => this.pick({ request: null, step: null }) }));
    }
    if (outline.only) return chips;
    const zoomTo = (zoom) => () => ((this.zoom = zoom), this.show());
    const metrics = Object.entries(METRICS).map(([name, { of }]) => {
      const isKnown = this.overview.requests.some((one) => of(one) != null);
      return [name, outline.metrics[name][0] + (isKnown ? "" : " (not recorded)"), !isKnown];
    });
    return [
      menu("Heat map", metrics, this.metric, (name) => ((this.metric = name), this.show())),
      chips.length ? chips : el("span", { class: "tk-hint tk-wide" }, "Drag across the timeline, or click an incident or an instance. Orange lanes hold hurt requests."),
      picks.window && !isSame(picks.window, this.zoom) && button("Zoom to selection", zoomTo(picks.window)),
      this.zoom && button("Whole run", zoomTo(null)),
    ];
  }

  #buildBar() {
    const complaint = el("span", { class: "tk-over", role: "alert" });
    const box = el("input", { type: "search", placeholder: "Request or trace id", "aria-label": "Request or trace id" });
    box.oninput = () => ((this.searched = box.value.trim()), fill(complaint), this.show());
    const form = el("form", { role: "search" }, box, el("button", { class: "tk-button" }, "Find"));
    form.onsubmit = (event) => (event.preventDefault(), this.find(box.value.trim()).catch((error) => fill(complaint, error.message)));
    const sections = { Findings: "findings", Tables: "tables", "Six steps": "steps", "Close-up": "closeup" };
    const jumps = Object.entries(sections).map(([label, name]) => button(label, () => this.reveal(`.tk-${name} h2`)));
    const pin = button("Unpin", () => (pin.textContent = this.root.classList.toggle("tk-unpinned") ? "Pin" : "Unpin"), { title: "Whether the timeline stays in view" });
    fill(this.part("bar"),
      el("nav", { class: "tk-menu" }, !this.outline.only && [jumps, pin], form),
      complaint,
      el("div", { class: "tk-chips tk-menu" }),
      !this.outline.only && el("div", { class: "tk-time" }, this.brush.element),
    );
  }

  async find(text) {
    if (!text) return;
    const found = requestsCalled(this.overview.requests, text);
    if (found.length > 1 && this.tables) return this.tables.open("Requests"), this.reveal(".tk-tables h2");
    await this.act(`request:${found[0]?.request_no ?? (await this.host.find(text))}`);
  }
}
