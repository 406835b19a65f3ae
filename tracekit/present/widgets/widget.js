// Appended to panel.js. Vega is large, so the first panel asks the kernel for it and the rest share it.

function loadVega(model) {
  globalThis.tracekitVega ??= new Promise((resolve, reject) => {
    const giveUp = setTimeout(() => {
      delete globalThis.tracekitVega;
      reject(new Error("The charts need a running kernel: run this cell again."));
    }, 120_000);
    model.on("msg:custom", async (message) => {
      if (!message.vega) return;
      clearTimeout(giveUp);
      await import(URL.createObjectURL(new Blob([message.vega], { type: "text/javascript" })));
      resolve(globalThis.vegaEmbed);
    });
    model.send({ needs: "vega" });
  });
  return globalThis.tracekitVega;
}

function render({ model, el }) {
  let takeDown = () => {};
  let drawing = Promise.resolve();

  async function draw() {
    const content = model.get("content");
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
