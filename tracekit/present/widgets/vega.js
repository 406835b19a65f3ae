// Vega is large, so the first widget asks the kernel for it and the rest share it.

const ASK_AGAIN_MS = 5000;

// A busy kernel answers late, and a request made while the page reconnects is lost. So each widget keeps asking.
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
