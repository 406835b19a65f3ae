// A panel as a widget.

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
    const previous = takeDown;
    takeDown = await showPanel(
      el,
      content,
      () => loadVega(model),
      () => {},
    );
    previous();
  }

  // One at a time, so that a slow drawing cannot land on top of a newer one.
  const redraw = () => (drawing = drawing.then(draw).catch((error) => (el.textContent = error.message)));
  model.on("change:content", redraw);
  redraw();
  return () => takeDown();
}

export default { render };
