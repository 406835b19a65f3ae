// What the reader has picked, how a click changes it, and which requests it leaves. selection.py reads the same.

const NO_FILTERS = { window: null, instance: null, labels: [], cohort: null };
const NO_PICKS = { ...NO_FILTERS, request: null, step: null, view: "request" };

const filtersOf = ({ window, instance, labels, cohort }) => ({ window, instance, labels, cohort });
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const isNarrowed = (picks) => !isSame(filtersOf(picks), NO_FILTERS);

// A new filter lets go of the request and the step, which it may leave out.
function changeOf(action, picks) {
  const [, kind, rest] = action.match(/^(\w+):(.*)$/s);
  const filter = (change) => ({ ...change, request: null, step: null });
  const toggled = (name, value) => filter({ [name]: isSame(picks[name], value) ? null : value });
  switch (kind) {
    case "request":
      return { request: +rest, step: null, view: "request" };
    case "step":
      return { step: +rest };
    case "view":
      return { view: rest };
    case "window":
      return filter({ window: rest ? rest.split(":").map((seconds) => Math.round(seconds * 1e6) / 1000) : null });
    case "cohort":
      return toggled("cohort", rest.split(":").map(Number));
    case "instance":
      return toggled("instance", rest);
    case "label": {
      const label = JSON.parse(rest);
      const others = picks.labels.filter(([name]) => name !== label[0]);
      return filter({ labels: picks.labels.some((one) => isSame(one, label)) ? others : [...others, label] });
    }
  }
}

const windowAction = ([sinceMs, untilMs]) => `window:${sinceMs / 1000}:${untilMs / 1000}`;
const labelAction = (name, value) => `label:${JSON.stringify([name, value])}`;
const instancesOf = (request) =>
  request.last_instance ? [request.instance, request.last_instance] : [request.instance];

const hurtOn = (request) => request.losses?.[0].instance ?? request.instance;

// What the hurt among these lost, to each cause and on each instance.
const lossesOf = (requests) =>
  requests.flatMap((one) => (one.losses ?? []).map((loss) => ({ ...loss, weight: one.weight })));

function labelReader(outline, name) {
  const column = `label_${outline.label_names.indexOf(name)}`;
  return (request) => request[column] ?? outline.instances[request.instance].labels[name] ?? null;
}

function chosenRequests(outline, requests, { window, instance, labels, cohort }) {
  const inBand = (tokens, least) => tokens != null && tokens >= least && tokens <= Math.max(4 * least - 1, 0);
  const tests = [
    window && ((one) => overlaps(one, window)),
    instance != null && ((one) => one.instance === instance || one.last_instance === instance),
    cohort && ((one) => inBand(one.input_tokens, cohort[0]) && inBand(one.output_tokens, cohort[1])),
    ...labels.map(([name, value]) => {
      const read = labelReader(outline, name);
      return (one) => read(one) === value;
    }),
  ].filter(Boolean);
  return requests.filter((one) => one.weight && tests.every((test) => test(one)));
}

function filterChips({ outline, clock, picks }) {
  const band = (least) => (least ? `${whole(least)}-${whole(4 * least - 1)}` : "0");
  return [
    picks.window && [clock.range(picks.window), "window:"],
    picks.instance != null && [outline.instances[picks.instance].name, `instance:${picks.instance}`],
    ...picks.labels.map(([name, value]) => [
      value == null ? `no ${name}` : `${name}=${value}`,
      labelAction(name, value),
    ]),
    picks.cohort && [
      `${band(picks.cohort[0])} tokens in, ${band(picks.cohort[1])} out`,
      `cohort:${picks.cohort.join(":")}`,
    ],
  ].filter(Boolean);
}
