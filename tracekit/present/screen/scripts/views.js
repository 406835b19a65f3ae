// The six steps and the other views, which Python draws, with their menu.

const NO_CONTENT = { html: "", specs: [] };
const NOT_NARROWED =
  "This shows the whole run: a report narrows it only to a main incident. Use the notebook, or make a report of the selection.";

class Views {
  constructor(screen) {
    this.screen = screen;
    this.panes = [...screen.root.querySelectorAll("[data-view]")];
  }

  show() {
    const { root, picks, outline } = this.screen;
    for (const item of root.querySelectorAll('.tk-steps .tk-menu > [data-action^="view:"]')) {
      item.setAttribute("aria-pressed", item.dataset.action === `view:${picks.view}`);
    }
    root.classList.toggle("tk-narrowed", isNarrowed(picks));
    const open = this.panes.filter((pane) => [picks.view, outline.only].includes(pane.dataset.view));
    for (const pane of this.panes) pane.classList.toggle("tk-closed", !open.includes(pane));
    return Promise.all(open.map((pane) => this.#draw(pane)));
  }

  // Closed ones are drawn while the reader reads, so that they open at once, and are there for printing.
  async drawAhead() {
    for (const pane of this.panes) if (pane.isConnected) await this.#draw(pane);
  }

  #draw(pane) {
    const { screen } = this;
    const { host, outline } = screen;
    const view = pane.dataset.view;
    const heedsRequest = view === "request" || (host.isLive && outline.views_of_a_life.includes(view));
    const picks = {
      ...screen.picks,
      view,
      step: null,
      follows: null,
      request: heedsRequest ? screen.picks.request : null,
    };
    return screen.update(`view ${view}`, pane.querySelector(".tk-note"), [picks], async (isCurrent) => {
      const { content, isWholeRun } = await host.view(picks);
      const isStale = isWholeRun && (isNarrowed(picks) || picks.request != null);
      const page = el("div");
      const shown = isStale && view === "request" ? NO_CONTENT : content;
      const takeDown = await showPanel(page, shown, () => host.vega, screen.act, screen.width);
      if (!isCurrent()) return takeDown();
      screen.keep(`view ${view}`, { finalize: takeDown });
      fill(pane.querySelector(".tk-page"), page);
      if (view === "cohorts" && host.isLive) return this.#metricMenu();
      return isStale && view !== "request" ? [emptyNote(NOT_NARROWED), commandFor(screen)] : null;
    });
  }

  #metricMenu() {
    const { screen } = this;
    const options = screen.outline.cohort_metrics.map((one) => [one, one]);
    return menu("Colour by", options, screen.picks.cohort_metric, (one) => screen.pick({ cohort_metric: one }));
  }
}
