// Keeps the parts of the screen in step with the picks.
//
// A host is a report or a notebook. It has `outline`, `vega`, `pack` and `isLive`; `remember(picks)`; and these, which
// may answer late: `ofRequest(number)`, `ofWindow(view)`, `step(number)`, `view(picks)`, `findings(picks)`, `find(id)`.

const SLOW_MS = 400;
const PLACES = { request: ".tk-life h4", step: ".tk-step", view: ".tk-steps h2" };

class Screen {
  #keys = new Map();
  #views = new Map();
  searched = "";

  constructor(root, host, picks) {
    Object.assign(this, {
      root,
      host,
      outline: host.outline,
      clock: new Clock(host.outline.clock),
      width: root.clientWidth || NARROW_PX,
    });
    this.picks = { ...NO_PICKS, view: host.outline.only ?? "request", ...picks };
    this.ready = this.#start();
  }

  part = (name) => this.root.querySelector(`.tk-${name}`);

  async #start() {
    this.overview = await unpack(this.host.pack);
    this.bar = new Bar(this, this.part("bar"));
    this.closeUp = new CloseUp(this);
    this.tables = this.part("tables") && new Tables(this, this.part("tables"));
    this.root.addEventListener("click", (event) => {
      const action = event.target.closest("[data-action]")?.dataset.action;
      if (action && !event.target.closest(".tk-page")) this.act(action);
      if (event.target.matches(".tk-copy")) copyCommand(event.target);
    });
    let timer;
    this.watcher = new ResizeObserver(() => {
      this.root.style.setProperty("--bar", `${this.part("bar").offsetHeight + 10}px`);
      clearTimeout(timer);
      timer = setTimeout(
        () => this.root.clientWidth && ((this.width = this.root.clientWidth), this.show()),
        RESIZE_SETTLE_MS,
      );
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
    this.reveal(
      kind === "cohort" && !this.host.isLive ? ".tk-tables h2" : PLACES[kind],
      kind === "step" ? "nearest" : "start",
    );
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
  update(name, place, inputs, build) {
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
      this.worst = largest(
        this.chosen.filter((one) => one.request_id != null),
        (one) => -one.rank,
      );
    }
    const number = picks.request ?? this.worst?.request_no;
    if (number !== this.lifeNo || !this.life) {
      this.lifeNo = number;
      this.life =
        number == null
          ? Promise.resolve(null)
          : this.host.ofRequest(number).then((pack) => new Life(outline, pack, number));
    }
    this.#showMenu();
    const isLifeShown = !outline.only || picks.view === "request";
    return Promise.all([
      this.bar.show(),
      this.update("selection", this.part("selection"), [filters], () => selectionCard(this)),
      this.update("findings", this.part("followed"), [filters, picks.follows], (isCurrent) =>
        this.#findings(isCurrent),
      ),
      this.update("tables", this.part("tables"), [filters, this.searched], () => this.tables.show()),
      this.update(
        "life",
        isLifeShown && this.part("life"),
        [number, picks.request, picks.step, isNarrowed(picks), width],
        async () => {
          const life = await this.life;
          return life ? requestPage(this, life) : emptyNote("No request is in the selection.");
        },
      ),
      this.#showView(outline.only ?? picks.view),
      this.closeUp.show(),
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
    const picks = {
      ...this.picks,
      view: name,
      step: null,
      follows: null,
      ...(this.host.isLive ? {} : { request: name === "request" ? this.picks.request : null }),
    };
    return this.update(`view ${name}`, pane.querySelector(".tk-note"), [picks], async (isCurrent) => {
      const { content, isWholeRun } = await this.host.view(picks);
      const page = el("div");
      const isStale = isWholeRun && (isNarrowed(picks) || picks.request != null);
      const takeDown = await showPanel(
        page,
        isStale && name === "request" ? { html: "", specs: [] } : content,
        () => this.host.vega,
        this.act,
        this.width,
      );
      if (!isCurrent()) return takeDown();
      this.keep(`view ${name}`, { finalize: takeDown });
      fill(pane.querySelector(".tk-page"), page);
      if (name === "cohorts" && this.host.isLive) {
        return menu(
          "Colour by",
          this.outline.cohort_metrics.map((one) => [one, one]),
          picks.cohort_metric,
          (one) => this.pick({ cohort_metric: one }),
        );
      }
      return isStale && name !== "request"
        ? [
            emptyNote(
              "This shows the whole run: a report narrows it only to a main incident. Use the notebook, or make a report of the selection.",
            ),
            commandFor(this),
          ]
        : null;
    });
  }

  async #findings(isCurrent) {
    const whole = this.part("cards");
    markCardsOutside(this, whole);
    whole.hidden = false;
    if (!isNarrowed(this.picks)) return null;
    const html = await this.host.findings(this.picks);
    if (!html)
      return [
        hint("These findings are of the whole run."),
        !this.host.isLive && el("details", null, el("summary", null, "Diagnose the selection alone"), commandFor(this)),
      ];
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
}
