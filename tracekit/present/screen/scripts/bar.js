// The part that stays in view: the way to each section, the search, the chips and the timeline.

const SECTIONS = { Findings: "findings", Tables: "tables", "Six steps": "steps", "Close-up": "closeup" };

class Bar {
  #zoom = null;
  #metric;
  #complaint = el("span", { class: "tk-over", role: "alert" });

  constructor(screen, place) {
    const { outline, root } = screen;
    Object.assign(this, { screen, brush: new Brush(screen) });
    this.#metric = outline.first_metric;
    const jumps = Object.entries(SECTIONS).map(([label, name]) => button(label, () => screen.reveal(`.tk-${name} h2`)));
    const togglePin = () => (pin.textContent = root.classList.toggle("tk-unpinned") ? "Pin" : "Unpin");
    const pin = button("Unpin", togglePin, { title: "Whether the timeline stays in view" });
    // It would take a third of a phone.
    if (screen.width < NARROW_PX && !outline.only) togglePin();
    fill(
      place,
      el("nav", { class: "tk-menu" }, !outline.only && [jumps, pin], this.#search()),
      this.#complaint,
      el("div", { class: "tk-chips tk-menu" }),
      !outline.only && el("div", { class: "tk-time" }, this.brush.element),
    );
  }

  complain(text) {
    fill(this.#complaint, text);
  }

  show() {
    const { screen } = this;
    const { picks, filters, outline, width } = screen;
    this.brush.show(picks.window);
    const draw = async (isCurrent) => {
      const drawn = await drawTimeline(screen, this.#zoom ?? outline.domain_ms, this.#metric);
      if (isCurrent()) this.brush.over(drawn);
    };
    return Promise.all([
      screen.update("chips", screen.part("chips"), [filters, picks.request, this.#zoom], () => this.#chips()),
      screen.update("timeline", screen.part("time"), [{ ...filters, window: this.#zoom }, this.#metric, width], draw),
    ]);
  }

  #chips() {
    const { screen } = this;
    const { picks, outline, overview } = screen;
    const chip = (text, more) =>
      el(
        "button",
        { class: "tk-chip", title: "Remove this filter", "aria-label": `Remove ${text}`, ...more },
        shortened(text, 60),
        " ✕",
      );
    const chips = filterChips(screen).map(([text, action]) => chip(text, { "data-action": action }));
    if (picks.request != null) {
      const id = overview.request(picks.request)?.request_id;
      chips.push(
        chip(id == null ? "one request" : `request ${id}`, {
          onclick: () => screen.pick({ request: null, step: null }),
        }),
      );
    }
    if (outline.only) return chips;
    const metrics = Object.entries(METRICS).map(([name, { of }]) => {
      const isKnown = overview.requests.some((one) => of(one) != null);
      return [name, outline.metrics[name][0] + (isKnown ? "" : " (not recorded)"), !isKnown];
    });
    const showMetric = (name) => {
      this.#metric = name;
      this.show();
    };
    const zoomTo = (zoom) => () => {
      this.#zoom = zoom;
      this.show();
    };
    const how = "Requests by time of arrival; lanes are orange where they were hurt. Click or drag to select.";
    return [
      menu("Heat map", metrics, this.#metric, showMetric),
      chips.length ? chips : el("span", { class: "tk-hint tk-wide" }, how),
      picks.window && !isSame(picks.window, this.#zoom) && button("Zoom to selection", zoomTo(picks.window)),
      this.#zoom && button("Whole run", zoomTo(null)),
    ];
  }

  #search() {
    const box = el("input", {
      type: "search",
      placeholder: "Request or trace id",
      "aria-label": "Request or trace id",
    });
    box.oninput = () => {
      this.screen.searched = box.value.trim();
      this.complain(null);
      this.screen.show();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if (box.value.trim()) this.#find(box).catch((error) => this.complain(error.message));
    };
    return el("form", { role: "search", onsubmit }, box, el("button", { class: "tk-button" }, "Find"));
  }

  // One match opens. Several stay listed in the table. An instance or a label becomes a filter.
  async #find(box) {
    const { screen } = this;
    const found = requestsCalled(screen.overview.requests, box.value);
    const filter = !found.length && !screen.outline.only && filterCalled(screen, box.value.trim());
    if (filter) {
      box.value = screen.searched = "";
      return screen.act(filter);
    }
    if (found.length > 1 && screen.tables) {
      screen.tables.open("Requests");
      return screen.reveal(".tk-tables h2");
    }
    const number = found[0]?.request_no ?? (await screen.host.find(box.value.trim()));
    box.value = screen.searched = "";
    await screen.act(`request:${number}`);
  }
}

function filterCalled({ outline, overview }, text) {
  const instance = Object.values(outline.instances).find((one) => [one.id, one.name].includes(text));
  if (instance) return `instance:${instance.id}`;
  for (const name of outline.group_labels) {
    const [read, value] = [
      labelReader(outline, name),
      text.startsWith(`${name}=`) ? text.slice(name.length + 1) : text,
    ];
    if (overview.requests.some((one) => read(one) === value)) return labelAction(name, value);
  }
}
