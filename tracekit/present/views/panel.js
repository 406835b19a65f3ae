// Shows one page, in a notebook or in the report. Its HTML was escaped in Python.

const BRUSH_SETTLE_MS = 250;

// Returns a function that takes the page down again.
async function showPanel(element, content, vegaEmbed, onAction) {
  // Drawn off screen and swapped in whole, so that the page does not jump on each click.
  const page = document.createElement("div");
  page.innerHTML = content.html;
  page.addEventListener("click", (event) => {
    const action = event.target.closest("[data-action]")?.dataset.action;
    if (action) onAction(action);
  });
  const views = await drawCharts(page, content.specs, vegaEmbed, onAction);
  element.classList.add("tk");
  element.replaceChildren(page);
  return () => views.forEach((view) => view.finalize());
}

function drawCharts(page, specs, vegaEmbed, onAction) {
  const places = page.querySelectorAll(".tk-chart");
  return Promise.all(
    specs.map(async (spec, index) => {
      const options = { renderer: "svg", actions: false, tooltip: { theme: isDark() ? "dark" : "light" } };
      const { view } = await vegaEmbed(places[index], spec, options);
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
