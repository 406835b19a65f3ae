// What the findings section adds for a selection.

const MOST_NAMED = 3;

function selectionCard(screen) {
  const { outline, chosen, host, picks } = screen;
  if (!isNarrowed(picks)) return null;
  if (!chosen.length) return emptyNote("No request is in the selection.");
  const hurt = chosen.filter((one) => one.is_hurt);
  const weigh = (requests, measure) => sum(requests, (one) => one.weight * measure(one));
  // The groups that hold most of some measure, each with its share.
  const leading = (requests, groupOf, measure, name) =>
    listed(
      [...Map.groupBy(requests, groupOf)]
        .map(([key, own]) => [key, weigh(own, measure) / weigh(requests, measure)])
        .filter(([, share]) => share >= 0.1)
        .sort(([, a], [, b]) => b - a)
        .slice(0, MOST_NAMED)
        .map(([key, share]) => [name(key), ` (${percent(share)})`]),
    );
  const lostBy = (part, name) =>
    leading(
      lossesOf(chosen),
      (loss) => loss[part],
      (loss) => loss.ms,
      name,
    );
  const isFleet = Object.keys(outline.instances).length > 1;
  const undecided = chosen.filter((one) => one.is_undecided);
  const about = chosen.some((one) => one.weight > 1) ? "~" : "";
  const latencies = ["ttft", "tpot", "worst_gap"].flatMap((name) => {
    const ms = quantile(chosen, METRICS[name].of, 0.99);
    const isOver = ms > outline.targets[METRICS[name].target];
    return ms == null
      ? []
      : [
          [
            term(outline.metrics[name]),
            " ",
            el("b", { class: isOver && "tk-over" }, isOver && "✗ ", about + duration(ms)),
          ],
        ];
  });
  const label = outline.sender_label;
  const named = chosen.filter((one) => one.request_id != null);
  const lines = {
    Requests: [
      `${tally(chosen)} open, ${tally(hurt)} `,
      term(HURT),
      Object.keys(outline.targets).length > 0 && [
        `, ${tally(chosen.filter((one) => one.has_missed))} missed a target`,
        undecided.length > 0 && [`, ${tally(undecided)} `, term(UNDECIDED)],
      ],
    ],
    p99: listed(latencies),
    "Time lost to": lostBy("cause", (cause) => term(outline.causes[cause])),
    "Time lost on": isFleet ? lostBy("instance", (id) => link(`instance:${id}`, outline.instances[id].name)) : [],
    "Prompt tokens from": label
      ? leading(
          chosen,
          labelReader(outline, label),
          (one) => one.input_tokens,
          (value) => link(labelAction(label, value), value == null ? `no ${label}` : `${label}=${value}`),
        )
      : [],
    "Worst served": named.length ? [requestLink(largest(named, (one) => -one.rank))] : [],
  };
  const follow =
    host.isLive &&
    el(
      "label",
      null,
      el("input", {
        type: "checkbox",
        "data-key": "follow",
        checked: Boolean(picks.follows),
        onchange: (event) => screen.pick({ follows: event.target.checked }),
      }),
      " Findings follow the selection",
    );
  return el(
    "div",
    { class: "tk-card tk-selected" },
    el("h3", null, "In the selection"),
    el(
      "dl",
      null,
      Object.entries(lines)
        .filter(([, parts]) => parts.length)
        .map(([name, parts]) => [el("dt", null, name), el("dd", null, parts)]),
    ),
    follow,
  );
}

// The whole run's cards stay, and those of another time or place say so.
function markCardsOutside({ outline, picks }, place) {
  place.querySelectorAll(".tk-finding").forEach((card, index) => {
    const finding = outline.findings[index];
    const isOtherTime = picks.window && finding.start_ms != null && !overlaps(finding, picks.window);
    const isOtherPlace =
      picks.instance != null && finding.instances.length > 0 && !finding.instances.includes(picks.instance);
    card.classList.toggle("tk-outside", Boolean(isOtherTime || isOtherPlace));
  });
}

// For a report, which cannot ask again.
function commandFor({ outline, clock, picks }) {
  const quoted = (text) => (/^[\w.:=@/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
  const flags = [
    ...(picks.window ? ["--since", clock.iso(picks.window[0]), "--until", clock.iso(picks.window[1])] : []),
    ...(picks.instance == null ? [] : [`--instance=${picks.instance}`]),
    ...picks.labels.filter(([, value]) => value != null).map(([name, value]) => `--where=${name}=${value}`),
  ];
  if (!flags.length) return null;
  const targets = Object.entries(outline.targets).map(([name, ms]) => `--slo-${name}-ms ${ms}`);
  const text = ["tracekit report TRACE --out part.html", ...flags.map(quoted), ...targets].join(" ");
  return el("div", { class: "tk-command" }, el("code", null, text), el("button", { class: "tk-copy" }, "Copy"));
}
