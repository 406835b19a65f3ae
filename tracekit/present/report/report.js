// The report as the screen's host. Every answer is already in the file, and the picks live in the address.

const held = JSON.parse(document.getElementById("held").textContent);
const root = document.getElementById("root");

// A request goes by its id, so that a link to it also opens in a later report of the same trace.
function toAddress(picks, pack) {
  const request = picks.request == null ? null : pack.request(picks.request);
  const isUnique = request && pack.where("requests", "request_id", request.request_id).length === 1;
  const entries = [
    request && ["request", isUnique ? request.request_id : request.span_id],
    picks.step != null && ["step", picks.step],
    picks.view !== "request" && ["view", picks.view],
    picks.window && ["window", picks.window.map((ms) => ms / 1000).join(":")],
    picks.instance != null && ["instance", picks.instance],
    picks.cohort && ["cohort", picks.cohort.join(":")],
    ...picks.labels.flatMap(([name, value]) => [
      ["label", name],
      value == null ? ["is", "unset"] : ["is", `=${value}`],
    ]),
  ];
  return `#${new URLSearchParams(entries.filter(Boolean))}`;
}

// What an address names that this report lacks is left out.
function fromAddress(pack) {
  const given = new URLSearchParams(location.hash.slice(1));
  const picks = { ...NO_PICKS };
  const take = (name, isValid) =>
    isValid(given.get(name) ?? "") && Object.assign(picks, changeOf(`${name}:${given.get(name)}`, picks));
  take("window", (text) => /^-?[\d.]+:[\d.]+$/.test(text));
  take("cohort", (text) => /^\d+:\d+$/.test(text));
  take("instance", (text) => Object.hasOwn(held.outline.instances, text));
  take("view", (text) => Object.hasOwn(held.views, text));
  take("step", (text) => /^-?\d+$/.test(text) && pack.step(+text));
  const values = given.getAll("is").map((text) => (text.startsWith("=") ? text.slice(1) : null));
  picks.labels = given.getAll("label").map((name, index) => [name, values[index] ?? null]);
  const id = given.get("request");
  picks.request =
    pack.requests.find((one) => id != null && [one.request_id, one.span_id, one.trace_id].includes(id))?.request_no ??
    null;
  return { picks, missingId: picks.request == null ? id : null };
}

function startScreen() {
  const prepared = (picks) =>
    held.incidents.find((one) =>
      isSame(filtersOf(picks), { ...NO_FILTERS, window: changeOf(one.action, picks).window }),
    );
  const notHeld = (id) =>
    held.outline.holds
      ? `No request held here has the id “${id}”. ${held.outline.holds}`
      : `No request has the id “${id}”.`;
  const pack = async () => screen.overview;
  const host = {
    outline: held.outline,
    pack: held.pack,
    vega: vegaEmbed,
    ofRequest: pack,
    ofWindow: pack,
    step: async (number) => screen.overview.step(number),
    findings: async (picks) => prepared(picks)?.findings,
    find: async (id) => Promise.reject(new Error(notHeld(id))),
    addressOf: (request) => toAddress({ ...NO_PICKS, request: request.request_no }, screen.overview),
    async view(picks) {
      const content = prepared(picks)?.views[picks.view];
      return { content: content ?? held.views[picks.view], isWholeRun: !content };
    },
    remember(picks) {
      const address = toAddress(picks, screen.overview);
      if (address !== (location.hash || "#")) history.pushState(null, "", address);
    },
  };
  const screen = new Screen(root, host, {});
  async function followAddress() {
    const { picks, missingId } = fromAddress(screen.overview);
    screen.picks = picks;
    await screen.show();
    screen.bar.complain(missingId != null && notHeld(missingId));
    if (picks.request != null) screen.reveal(PLACES.request);
  }
  addEventListener("popstate", followAddress);
  screen.ready.then(followAddress).then(() => screen.views.drawAhead());
}

if (held.outline) startScreen();
else
  showPanel(
    root,
    { html: root.innerHTML, specs: held.specs },
    () => vegaEmbed,
    () => {},
  );

// Evidence is printed, though it is folded on screen. Queries are not.
addEventListener("beforeprint", () => {
  for (const fold of document.querySelectorAll("details:not(:has(pre))")) fold.open = true;
});
