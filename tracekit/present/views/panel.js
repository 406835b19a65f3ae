// Shows one page, in a notebook or in the report. Its HTML was escaped in Python.

const RESIZE_SETTLE_MS = 200;
// Every chart's plot starts this far in, so that they line up. A narrow page has less room for labels.
const LEFT_PX = { wide: 190, narrow: 104 };
const RIGHT_PX = { wide: 70, narrow: 56 };
const NARROW_PX = 640;

// Returns a function that takes the page down again. `loadVega` is called only if it has charts.
async function showPanel(element, content, loadVega, onAction, firstWidth = NARROW_PX) {
  const vegaEmbed = content.specs.length ? await loadVega() : null;
  // Drawn off screen and swapped in whole, so that the page does not jump on each click.
  const page = document.createElement("div");
  page.innerHTML = content.html;
  page.addEventListener("click", (event) => {
    const action = event.target.closest("[data-action]")?.dataset.action;
    if (action) onAction(action);
    if (event.target.matches(".tk-copy")) copyCommand(event.target);
  });
  element.classList.add("tk");
  let width = element.clientWidth || firstWidth;
  let views = await drawCharts(page, content.specs, width, vegaEmbed, onAction);
  element.replaceChildren(page);

  const takeDown = () => views.forEach((view) => view.finalize());
  let timer;
  async function refit() {
    if (!page.clientWidth || Math.abs(page.clientWidth - width) < 20) return;
    width = page.clientWidth;
    takeDown();
    views = await drawCharts(page, content.specs, width, vegaEmbed, onAction);
  }
  const watcher = new ResizeObserver(() => (clearTimeout(timer), (timer = setTimeout(refit, RESIZE_SETTLE_MS))));
  watcher.observe(page);
  return () => (watcher.disconnect(), clearTimeout(timer), takeDown());
}

// The text is selected too, for a page that may not write to the clipboard.
function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  navigator.clipboard?.writeText(code.textContent).then(
    () => (button.textContent = "Copied"),
    () => {},
  );
}

// Vega-Lite follows a container's width only for a single plot.
function fitted(spec, pageWidth) {
  const size = pageWidth < NARROW_PX ? "narrow" : "wide";
  const left = LEFT_PX[size];
  function fit(part, room) {
    const { hconcat, vconcat, ...rest } = part;
    if (vconcat) return { ...rest, vconcat: vconcat.map((one) => fit(one, room)) };
    if (hconcat && size === "narrow") return { ...rest, vconcat: hconcat.map((one) => fit(one, room)) };
    if (hconcat) return { ...rest, spacing: 70, hconcat: hconcat.map((one) => fit(one, (room - 70) / 2)) };
    return { ...rest, width: room };
  }
  const room = pageWidth - left - RIGHT_PX[size];
  const config = structuredClone(spec.config);
  // Ids mostly differ at their ends, so a long label loses its middle.
  config.axisYBand = { labelLimit: left, labelExpr: `truncate(datum.label, ${Math.floor(left / 7.4)}, 'center', '…')` };
  config.axisX = { tickCount: size === "narrow" ? 3 : 6 };
  config.title.limit = room + RIGHT_PX[size];
  config.legend.columns = size === "narrow" ? 2 : 6;
  return { ...fit(spec, room), config, padding: { top: 4, bottom: 4, left: 0, right: 0 } };
}

// Vega leaves as much room on the left as the labels take. The rest is made up here.
function lineUp(place, view, pageWidth) {
  const left = LEFT_PX[pageWidth < NARROW_PX ? "narrow" : "wide"];
  place.style.paddingLeft = `${Math.max(left - view.origin()[0], 0)}px`;
}

function drawCharts(page, specs, width, vegaEmbed, onAction) {
  const places = page.querySelectorAll(".tk-chart");
  return Promise.all(
    specs.map(async (spec, index) => {
      const view = await embed(places[index], fitted(spec, width), vegaEmbed, onAction);
      lineUp(places[index], view, width);
      return view;
    }),
  );
}

async function embed(place, spec, vegaEmbed, onAction, more = {}) {
  const options = { renderer: "svg", actions: false, tooltip: { theme: isDark() ? "dark" : "light" }, ...more };
  const { view } = await vegaEmbed(place, spec, options);
  view.addEventListener("click", (_, item) => item?.datum?.action && onAction(item.datum.action));
  letKeysClick(place, onAction);
  return view;
}

// A chart is one stop for Tab. The arrows go from mark to mark, and Enter clicks.
function letKeysClick(place, onAction) {
  const actionOf = (mark) => mark.__data__?.datum?.action;
  const marks = [...place.querySelectorAll(".role-mark > *")].filter(
    (mark) => actionOf(mark) && !mark.__data__.datum.is_for_pointer,
  );
  marks.forEach((mark, index) => mark.setAttribute("tabindex", index ? -1 : 0));
  if (marks.length) marks[0].dataset.key = "first mark";
  place.onkeydown = (event) => {
    const index = marks.indexOf(event.target);
    const shift = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (index < 0 || !(shift || event.key === "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (shift) marks.at((index + shift) % marks.length).focus();
    else onAction(actionOf(event.target));
  };
}

function isDark() {
  const jupyterIsLight = document.body.dataset.jpThemeLight;
  return jupyterIsLight ? jupyterIsLight === "false" : matchMedia("(prefers-color-scheme: dark)").matches;
}
