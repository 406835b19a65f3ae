// Appended to panel.js. The sections are already in the document; this draws their charts and follows clicks.

const pages = JSON.parse(document.getElementById("pages").textContent);
const notice = document.getElementById("notice");
let noticeTimer;

async function follow(action, section) {
  const content = pages.clicks[action];
  const kind = action.split(":")[0];
  if (!content) {
    notice.textContent = `A report holds only the slowest requests and steps. For this ${kind}, use: tracekit lab TRACE`;
    notice.hidden = false;
    clearTimeout(noticeTimer);
    noticeTimer = setTimeout(() => (notice.hidden = true), 5000);
    return;
  }
  const slot = `.tk-${kind}-slot`;
  const home = kind === "request" ? document.getElementById("request") : section;
  const target = kind === "request" ? home : (home.querySelector(slot) ?? document.querySelector(slot));
  await showPanel(target, content, vegaEmbed, (next) => follow(next, home));
  target.scrollIntoView({ block: kind === "request" ? "start" : "nearest" });
}

for (const [name, specs] of Object.entries(pages.specs)) {
  const section = document.getElementById(name);
  showPanel(section, { html: section.innerHTML, specs }, vegaEmbed, (action) => follow(action, section));
}

// Evidence is printed, though it is folded on screen. Queries are not.
addEventListener("beforeprint", () => {
  for (const fold of document.querySelectorAll("details:not(:has(pre))")) fold.open = true;
});
