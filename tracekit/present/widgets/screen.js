// The notebook as the screen's host. What the first pack lacks, it asks of the kernel.

// A question that is lost in a reload, or that a busy kernel has not reached, is asked again.
function questioner(model) {
  const waiting = new Map();
  model.on("msg:custom", ({ id, answer, error }) => waiting.get(id)?.(answer, error));
  const ask = (question, ...details) =>
    new Promise((resolve, reject) => {
      const id = `${Math.random()}`;
      const send = () => model.send({ id, question, details });
      const timer = setInterval(send, ASK_AGAIN_MS);
      waiting.set(id, (answer, error) => {
        clearInterval(timer);
        waiting.delete(id);
        if (error) reject(new Error(error));
        else resolve(answer);
      });
      send();
    });
  return { ask, giveUp: () => waiting.forEach((settle) => settle(null, "The screen was closed.")) };
}

function render({ model, el: place }) {
  const { ask, giveUp } = questioner(model);
  let screen;

  function start() {
    screen?.takeDown();
    const { html, outline, pack } = model.get("content");
    const root = Object.assign(el("div", { class: "tk tk-screen" }), { innerHTML: html });
    // Or JupyterLab would take Enter and the arrows for its own.
    root.onkeydown = (event) => void (event.ctrlKey || event.metaKey || event.stopPropagation());
    place.classList.toggle("tk-scroller", !outline.only);
    fill(place, root);
    const host = {
      outline,
      pack,
      isLive: true,
      vega: loadVega(model),
      ofRequest: (number) => ask("of_request", number).then(unpack),
      ofWindow: ({ instances, window }) => ask("of_window", instances, ...window).then(unpack),
      step: (number) => ask("step", number),
      view: async (picks) => ({ content: await ask("view", picks) }),
      findings: async (picks) => picks.follows && ask("findings", picks),
      find: (id) => ask("find", id),
      unscope: (name) => model.send({ unscope: name }),
      remember: (picks) => (model.set("picks", picks), model.save_changes()),
    };
    const started = (screen = new Screen(root, host, model.get("picks")));
    started.ready.then(() => started.views.drawAhead());
  }

  model.on("change:content", start);
  start();
  return () => (screen.takeDown(), giveUp());
}

export default { render };
