// Keeps the parts of the screen in step with the picks.
//
// A host is a report or a notebook. It has `outline`, `vega`, `pack` and `isLive`; `remember(picks)`; and these, which
// may answer late: `ofRequest(number)`, `ofWindow(view)`, `step(number)`, `view(picks)`, `findings(picks)`, `find(id)`.

const SLOW_MS = 400;
const PLACES = { request: ".tk-life h4", step: ".tk-step", view: ".tk-steps h2" };

class Screen {
  #keys = new Map();
  #charts = new Map();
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
    this.views = new Views(this);
    this.closeUp = new CloseUp(this);
    this.tables = this.part("tables") && new Tables(this, this.part("tables"));
    this.root.addEventListener("click", (event) => {
      const action = event.target.closest("[data-action]")?.dataset.action;
      if (action && !event.target.closest(".tk-page")) this.act(action);
      if (event.target.matches(".tk-copy")) copyCommand(event.target);
    });
    let timer;
    const refit = () => {
      this.width = this.root.clientWidth || this.width;
      this.show();
    };
    this.watcher = new ResizeObserver(() => {
      this.#measureBar();
      clearTimeout(timer);
      timer = setTimeout(refit, RESIZE_SETTLE_MS);
    });
    [this.root, this.part("bar")].forEach((one) => this.watcher.observe(one));
    this.root.classList.add("tk-started");
    await this.show();
  }

  // So that nothing is scrolled to where the bar would cover it.
  #measureBar() {
    const bar = this.part("bar");
    const coveredPx = getComputedStyle(bar).position === "sticky" ? bar.offsetHeight : 0;
    this.root.style.setProperty("--bar", `${coveredPx + 10}px`);
  }

  takeDown() {
    this.watcher?.disconnect();
    this.#charts.forEach((view) => view.finalize());
  }

  keep(name, view) {
    this.#charts.get(name)?.finalize();
    this.#charts.set(name, view);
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
    this.#measureBar();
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
      this.views.show(),
      this.closeUp.show(),
    ]);
  }

  async #findings(isCurrent) {
    const whole = this.part("cards");
    markCardsOutside(this, whole);
    whole.hidden = false;
    if (!isNarrowed(this.picks)) return null;
    const html = await this.host.findings(this.picks);
    if (!html)
      return [
        hint("The findings below were made from the whole run."),
        !this.host.isLive && el("details", null, el("summary", null, "Diagnose the selection alone"), commandFor(this)),
      ];
    if (!isCurrent()) return null;
    if (whole.contains(document.activeElement)) this.part("findings h2").focus({ preventScroll: true });
    whole.hidden = true;
    return Object.assign(el("div"), { innerHTML: html });
  }
}
