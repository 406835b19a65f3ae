// Shows one page, in a notebook or in the report. Its HTML was escaped in Python.

const BRUSH_SETTLE_MS = 250;
const RESIZE_SETTLE_MS = 200;
// Every chart's plot starts this far in, so that they line up. A narrow page has less room for labels.
const LEFT_PX = { wide: 190, narrow: 104 };
const RIGHT_PX = { wide: 70, narrow: 56 };
const NARROW_PX = 640;

// Returns a function that takes the page down again.
async function showPanel(element, content, vegaEmbed, onAction) {
  // Drawn off screen and swapped in whole, so that the page does not jump on each click.
  const page = document.createElement("div");
  page.innerHTML = content.html;
  page.addEventListener("click", (event) => {
    const action = event.target.closest("[data-action]")?.dataset.action;
    if (action) onAction(action);
    if (event.target.matches(".tk-copy")) copyCommand(event.target);
  });
  element.classList.add("tk");
  let width = element.clientWidth || NARROW_PX;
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
  const places = page.querySelectorAll(":scope > .tk-chart");
  return Promise.all(
    specs.map(async (spec, index) => {
      const options = { renderer: "svg", actions: false, tooltip: { theme: isDark() ? "dark" : "light" } };
      const { view } = await vegaEmbed(places[index], fitted(spec, width), options);
      lineUp(places[index], view, width);
      view.addEventListener("click", (_, item) => item?.datum?.action && onAction(item.datum.action));
      if (spec.params?.some((param) => param.name === "brush")) {
        let timer;
        view.addSignalListener("brush", (_, brush) => {
          const range = Object.values(brush)[0];
          clearTimeout(timer);
          timer = setTimeout(() => onAction(range ? `window:${range.join(":")}` : "window"), BRUSH_SETTLE_MS);
        });
      }
      return view;
    }),
  );
}

function isDark() {
  const jupyterIsLight = document.body.dataset.jpThemeLight;
  return jupyterIsLight ? jupyterIsLight === "false" : matchMedia("(prefers-color-scheme: dark)").matches;
}
