// Fills the frame of charts/frame.py with boxes, lines and texts, and draws it.

const AXIS_PX = 22;
const TICK_STEPS_MS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500].concat(
  [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400, 604_800].map((s) => 1000 * s),
);

class Frame {
  boxes = [];
  lines = [];
  texts = [];

  // Its axis shows the clock, or with `zeroMs`, the time since then.
  constructor(screen, [sinceMs, untilMs], zeroMs = null) {
    Object.assign(this, { screen, sinceMs, untilMs: Math.max(untilMs, sinceMs + 0.001), zeroMs });
    const size = screen.width < NARROW_PX ? "narrow" : "wide";
    this.leftPx = LEFT_PX[size];
    this.rightPx = RIGHT_PX[size];
    this.plotPx = screen.width - this.leftPx - this.rightPx;
    this.pixelMs = (this.untilMs - sinceMs) / this.plotPx;
  }

  // Never thinner than can be seen and clicked.
  box({ start_ms, end_ms }, top, bottom, colour, more = {}, leastPx = 0) {
    const to_ms = Math.max(end_ms, start_ms + leastPx * this.pixelMs);
    const is_estimate = more.is_estimate && to_ms - start_ms > 6 * this.pixelMs && bottom - top > 8;
    this.boxes.push({ from_ms: start_ms, to_ms, top, bottom, colour, label: "", tip: null, ...more, is_estimate });
  }

  across(top, colour = "currentColor", is_dashed = false) {
    this.lines.push({ from_ms: this.sinceMs, to_ms: this.untilMs, top, bottom: top, colour, is_dashed });
  }

  down(atMs, top, bottom) {
    this.lines.push({ from_ms: atMs, to_ms: atMs, top, bottom, colour: "#8889" });
  }

  text(atMs, top, text, align = "left", more = {}) {
    this.texts.push({ from_ms: atMs, top, text, align, label: text, tip: null, ...more });
  }

  rowName(top, name, more = {}) {
    this.text(this.sinceMs, top, shortened(name, Math.floor(this.leftPx / 7.4)), "right", { label: name, ...more });
  }

  #ticks() {
    const { clock } = this.screen;
    const spanMs = this.untilMs - this.sinceMs;
    const least = Math.max((spanMs * (spanMs > 86_400_000 ? 130 : 95)) / this.plotPx, this.zeroMs == null ? 1 : 0);
    const stepMs = TICK_STEPS_MS.find((ms) => ms >= least) ?? least;
    const shiftMs = this.zeroMs == null ? clock.wallMs % stepMs : -this.zeroMs;
    const ticks = [];
    for (let n = Math.ceil((this.sinceMs + shiftMs) / stepMs); n * stepMs - shiftMs <= this.untilMs; n++) {
      const atMs = n * stepMs - shiftMs;
      const day = spanMs > 86_400_000 ? `${clock.day(atMs)} ` : "";
      ticks.push([atMs, this.zeroMs == null ? day + clock.time(atMs, stepMs) : roundDuration(n * stepMs)]);
    }
    return ticks;
  }

  async draw(name, heightPx) {
    const ticks = this.#ticks();
    const unit = this.zeroMs == null ? this.screen.clock.zone : this.leftPx > LEFT_PX.narrow ? "since arrival" : "";
    this.text(this.sinceMs - 36 * this.pixelMs, heightPx + 13, unit, "right");
    const values = {
      domain_ms: [this.sinceMs, this.untilMs],
      ticks_ms: ticks.map(([at]) => at),
      tick_labels: ticks.map(([, text]) => text),
    };
    const { frame } = this.screen.outline;
    const spec = {
      ...frame,
      params: frame.params.map((param) => ({ ...param, value: values[param.name] })),
      width: this.plotPx,
      height: heightPx,
      autosize: "none",
      padding: { left: this.leftPx, right: this.rightPx, top: 2, bottom: AXIS_PX },
    };
    const place = el("div", { class: "tk-frame", "data-chart": name });
    const { boxes, lines, texts } = this;
    const vegaEmbed = await this.screen.host.vega;
    // As a patch, the rows skip Vega-Lite, which would copy them all several times.
    const withRows = (vega) => ({
      ...vega,
      data: vega.data.map((one) => ({ ...one, values: { boxes, lines, texts }[one.name] })),
    });
    const view = await embed(place, spec, vegaEmbed, this.screen.act, { patch: withRows });
    this.screen.keep(name, view);
    return place;
  }
}

// Intervals in order, as lists of those that together are wide enough to see.
function visibleGroups(intervals, widthMs) {
  const groups = [];
  for (const one of intervals) {
    const last = groups.at(-1);
    if (last && one.end_ms - last[0].start_ms <= widthMs) last.push(one);
    else groups.push([one]);
  }
  return groups;
}
