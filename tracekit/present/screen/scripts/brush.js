// Picks a window on the timeline, by pointer or by keyboard. It lies over the chart, and lets tooltips through.

const LEAST_DRAG_PX = 4;

class Brush {
  #frame;
  #shade = el("div", { class: "tk-brush", hidden: true });
  #chart = el("div");

  constructor(screen) {
    this.screen = screen;
    const name = "Timeline. The left and right arrows move a window, plus and minus size it, and Escape clears it.";
    this.element = el(
      "div",
      { class: "tk-timeline", tabindex: 0, role: "group", "aria-label": name },
      this.#chart,
      this.#shade,
    );
    this.element.onpointerdown = (event) => this.#drag(event);
    this.element.onkeydown = (event) => this.#press(event);
  }

  over({ frame, place }) {
    this.#frame = frame;
    fill(this.#chart, place);
    this.show(this.screen.picks.window);
  }

  show(window) {
    this.#shade.hidden = !window || !this.#frame;
    if (this.#shade.hidden) return;
    const { leftPx, plotPx, sinceMs, pixelMs } = this.#frame;
    // In shares of the width, so that it still fits when the page is scaled for print.
    const [from, to] = window.map(
      (atMs) => (100 * (leftPx + clamp((atMs - sinceMs) / pixelMs, 0, plotPx))) / this.screen.width,
    );
    Object.assign(this.#shade.style, { left: `${from}%`, width: `${to - from}%` });
  }

  #drag(down) {
    if (!this.#frame || down.button) return;
    const { leftPx, plotPx, sinceMs, pixelMs } = this.#frame;
    const xOf = (event) => event.clientX - this.element.getBoundingClientRect().left - leftPx;
    const between = (event) =>
      [down, event].map((one) => sinceMs + clamp(xOf(one), 0, plotPx) * pixelMs).sort((a, b) => a - b);
    const isDrag = (event) =>
      Math.abs(event.clientX - down.clientX) >= LEAST_DRAG_PX && between(event)[0] < between(event)[1];
    this.element.onpointermove = (event) => {
      if (!event.buttons || !isDrag(event)) return;
      this.element.setPointerCapture(event.pointerId);
      this.show(between(event));
    };
    this.element.onpointerup = this.element.onpointercancel = (event) => {
      this.element.onpointermove = this.element.onpointerup = this.element.onpointercancel = null;
      if (event.type === "pointerup" && isDrag(event)) this.screen.act(windowAction(between(event)));
      else this.show(this.screen.picks.window);
    };
  }

  #press(event) {
    if (!this.#frame || event.target !== this.element) return;
    const { sinceMs, untilMs } = this.#frame;
    const picked = this.screen.picks.window;
    const [from, to] = picked ?? [sinceMs, sinceMs + (untilMs - sinceMs) / 20];
    const [shift, growth] =
      { ArrowLeft: [-0.5, 1], ArrowRight: [0.5, 1], "+": [0, 2], "=": [0, 2], "-": [0, 0.5] }[event.key] ?? [];
    if (!growth && !(picked && event.key === "Escape")) return;
    event.preventDefault();
    event.stopPropagation();
    if (!growth) return this.screen.act("window:");
    const halfMs = Math.min(growth * (to - from), untilMs - sinceMs) / 2;
    const middleMs = clamp((from + to) / 2 + (picked ? shift * (to - from) : 0), sinceMs + halfMs, untilMs - halfMs);
    this.screen.act(windowAction([middleMs - halfMs, middleMs + halfMs]));
  }
}
