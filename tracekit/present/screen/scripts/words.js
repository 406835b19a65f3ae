// Elements and numbers. Text from a trace only ever becomes a text node or an attribute's value.

function el(name, attributes, ...children) {
  const made = document.createElement(name);
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) made[key] = value;
    else if (value !== false && value != null) made.setAttribute(key, value === true ? "" : value);
  }
  made.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return made;
}

// Whoever had the keyboard's focus in there gets it back. If they are gone, it stays in this place.
function fill(place, ...children) {
  const focused = place.contains(document.activeElement) ? document.activeElement : null;
  const keyOf = (control) => control.dataset.key ?? control.dataset.action;
  place.replaceChildren(...el("div", null, children).childNodes);
  if (!focused) return;
  const controls = [...place.querySelectorAll("[data-key], [data-action]")];
  const same = controls.find((control) => keyOf(control) === keyOf(focused));
  if (!same) place.tabIndex = -1;
  (same ?? place).focus({ preventScroll: true });
}

const link = (action, ...label) => el("button", { class: "tk-link", "data-action": action }, label);
const button = (label, onclick, more) =>
  el("button", { class: "tk-button", "data-key": label, onclick, ...more }, label);
const hint = (...text) => el("p", { class: "tk-hint" }, text);
const emptyNote = (...text) => el("p", { class: "tk-empty" }, text);
const term = ([words, meaning]) => el("abbr", { title: meaning }, words);
const swatch = (colour) => el("span", { class: "tk-swatch", style: `background:${colour}` });

function menu(label, options, chosen, onPick) {
  const items = options.map(([value, text, disabled]) =>
    el("option", { value, selected: value === chosen, disabled }, text),
  );
  return el(
    "label",
    null,
    `${label} `,
    el("select", { "data-key": label, onchange: (e) => onPick(e.target.value) }, items),
  );
}

function requestLink(request) {
  return request?.request_id == null
    ? "a request not held here"
    : link(`request:${request.request_no}`, request.request_id);
}

const whole = (number) => Math.round(number).toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const sum = (items, measure) => items.reduce((total, item) => total + (measure(item) ?? 0), 0);
const clamp = (number, least, most) => Math.min(Math.max(number, least), most);
const largest = (items, measure) =>
  items.reduce((best, item) => (best && measure(best) >= measure(item) ? best : item), null);
const lengthMs = (interval) => interval.end_ms - interval.start_ms;
const overlaps = (interval, [since, until]) => interval.end_ms >= since && interval.start_ms <= until;
const shortened = (text, most) =>
  text.length <= most ? text : `${text.slice(0, most / 3)}…${text.slice((-2 * most) / 3 + 1)}`;

// These two follow numbers.py.
function duration(ms) {
  if (ms == null) return "unknown";
  if (ms === 0) return "0 ms";
  if (ms < 0.01) return `${+(ms * 1000).toPrecision(2)} µs`;
  const [value, unit] = ms >= 999.5 ? [ms / 1000, "s"] : [ms, "ms"];
  const digits = value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })} ${unit}`;
}

function percent(share) {
  if (share > 0 && share < 0.005) return "under 1%";
  return share >= 0.995 && share < 1 ? "over 99%" : `${Math.round(100 * share)}%`;
}

const roundDuration = (ms) => (ms >= 1000 ? `${+(ms / 1000).toFixed(3)} s` : `${+ms.toFixed(3)} ms`);

function listed(items) {
  return items.map((item, index) => [index === 0 ? "" : index === items.length - 1 ? " and " : ", ", item]);
}

// In the zone of the machine that made the page, so that it agrees with the text that Python wrote.
class Clock {
  constructor({ origin_ms, offset_ms, zone }) {
    Object.assign(this, { originMs: origin_ms, wallMs: origin_ms + offset_ms, zone });
  }

  // As exact as `grainMs` calls for.
  time(atMs, grainMs = 1000) {
    const length = grainMs >= 60_000 ? 5 : grainMs >= 1000 ? 8 : grainMs >= 100 ? 10 : 12;
    return new Date(Math.round(this.wallMs + atMs)).toISOString().slice(11, 11 + length);
  }

  day = (atMs) => new Date(this.wallMs + atMs).toISOString().slice(5, 10);
  iso = (atMs) => new Date(this.originMs + atMs).toISOString();

  range([since, until]) {
    const grainMs = Math.min((until - since) / 10, 1000);
    const edge = (atMs) => (this.day(since) === this.day(until) ? "" : `${this.day(atMs)} `) + this.time(atMs, grainMs);
    return `${edge(since)} to ${edge(until)} ${this.zone}`;
  }
}
