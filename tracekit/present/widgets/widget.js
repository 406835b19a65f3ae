// Appended to panel.js. Vega is large, so the first panel asks the kernel for it and the rest share it.

const ASK_AGAIN_MS = 5000;

// A busy kernel answers late, and a request made while the page reconnects is lost. So each panel keeps asking.
function loadVega(model) {
  const shared = (globalThis.tracekitVega ??= {});
  shared.loaded ??= new Promise((resolve) => (shared.resolve = resolve));
  if (shared.hasArrived) return shared.loaded;
  const ask = () => shared.hasArrived || model.send({ needs: "vega" });
  const timer = setInterval(ask, ASK_AGAIN_MS + Math.random() * ASK_AGAIN_MS);
  model.on("msg:custom", async (message) => {
    if (!message.vega || shared.hasArrived) return;
    shared.hasArrived = true;
    await import(URL.createObjectURL(new Blob([message.vega], { type: "text/javascript" })));
    shared.resolve(globalThis.vegaEmbed);
  });
  if (!shared.hasAsked) ask();
  shared.hasAsked = true;
  return shared.loaded.finally(() => clearInterval(timer));
}

function showWithoutCharts(element, content) {
  element.classList.add("tk");
  element.innerHTML = content.html;
  for (const place of element.querySelectorAll(".tk-chart")) {
    place.classList.add("tk-empty");
    place.textContent = "Loading the chart. It appears once the kernel is running and free.";
  }
}

function render({ model, el }) {
  let takeDown = () => {};
  let drawing = Promise.resolve();

  async function draw() {
    const content = model.get("content");
    if (content.specs.length && !globalThis.tracekitVega?.hasArrived) showWithoutCharts(el, content);
    const vegaEmbed = content.specs.length ? await loadVega(model) : null;
    const previous = takeDown;
    takeDown = await showPanel(el, content, vegaEmbed, (action) => model.send({ action }));
    previous();
  }

  // One at a time, so that a slow drawing cannot land on top of a newer one.
  const redraw = () => (drawing = drawing.then(draw).catch((error) => (el.textContent = error.message)));
  model.on("change:content", redraw);
  model.on("msg:custom", ({ reveal }) => {
    if (reveal) drawing.then(() => el.querySelector(reveal)?.scrollIntoView({ block: "nearest" }));
  });
  redraw();
  return () => takeDown();
}

export default { render };
