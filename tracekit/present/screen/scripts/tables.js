// The selection's requests, instances and labels, as tables to sort.

const PAGE_ROWS = 8;
const HURT = ["hurt", "Requests that missed a target, failed, or lost enough time for a user to notice."];
const UNDECIDED = ["undecided", "Requests of which the trace cannot say whether they met the targets."];
const LOST = ["time lost", "By the hurt requests, to any cause, beyond what is ordinary. An estimate."];
const COST = ["cost others", "Time that other requests stood still or queued while these prompts ran. An estimate."];

const harmMs = (request) => request.stalled_ms + request.delayed_ms;
const aboutDuration = (ms) => (ms ? `~${duration(ms)}` : "");

class Tables {
  #tab = "Requests";
  #label;
  #sorts = {};
  #numRows = PAGE_ROWS;

  constructor(screen, place) {
    Object.assign(this, { screen, place });
    this.#label = screen.outline.group_labels[0];
  }

  open(tab) {
    this.#tab = tab;
    this.show();
  }

  show(numRows = PAGE_ROWS) {
    this.#numRows = numRows;
    const tabs = { Requests: () => this.#requests(), Instances: () => this.#instances(), Labels: () => this.#labels() };
    const buttons = Object.keys(tabs).map((name) =>
      button(name, () => this.open(name), { "aria-pressed": `${name === this.#tab}` }),
    );
    const parts = Object.entries(tabs).map(([name, build]) =>
      el(
        "div",
        { class: name === this.#tab ? "" : "tk-closed", "data-table": name },
        el("h3", { class: "tk-print-only" }, name),
        build(),
      ),
    );
    fill(this.place, el("h2", { tabindex: -1 }, "Tables"), el("div", { class: "tk-menu" }, buttons), parts);
  }

  #requests() {
    const { outline, clock, overview, chosen, searched } = this.screen;
    const rows = searched
      ? requestsCalled(overview.requests, searched)
      : chosen.filter((one) => one.request_id != null);
    const latency = (name) => ({
      title: outline.metrics[name],
      of: METRICS[name].of,
      text: duration,
      target: outline.targets[METRICS[name].target],
    });
    const readLabel = outline.sender_label && labelReader(outline, outline.sender_label);
    const columns = [
      {
        title: ["rank", "1 is the worst served: it lost most time beyond what is ordinary."],
        of: (one) => one.rank,
        text: whole,
        isRising: true,
      },
      { title: ["request"], of: (one) => one.request_id, text: (_, one) => requestLink(one), isText: true },
      { title: ["arrived"], of: (one) => one.start_ms, text: (ms) => clock.time(ms), isRising: true },
      Object.keys(outline.instances).length > 1 && {
        title: ["instance"],
        of: (one) => outline.instances[one.instance].name,
        isText: true,
      },
      readLabel && { title: [outline.sender_label], of: readLabel, isText: true },
      rows.some((one) => one.status !== "ok") && { title: ["status"], of: (one) => one.status, isText: true },
      { title: ["in", "Prompt tokens."], of: (one) => one.input_tokens, text: whole },
      { title: ["out", "Output tokens."], of: (one) => one.output_tokens, text: whole },
      ...["ttft", "tpot", "worst_gap"].map(latency),
      {
        title: ["hurt by", "The cause that cost it most."],
        of: (one) => one.cause,
        text: (cause) => term(outline.causes[cause]),
        isText: true,
      },
      { title: COST, of: (one) => harmMs(one) || null, text: aboutDuration },
    ];
    const about = searched
      ? `${counted(rows.length, "request")} in the whole trace with “${searched}” in an id.`
      : `${tally(chosen)} ${isNarrowed(this.screen.picks) ? "in the selection" : "in all"}${rows.length < sum(chosen, (one) => one.weight) - 0.5 ? `, of which ${whole(rows.length)} are listed` : ""}.`;
    return [hint(about, " ", outline.holds), this.#sorted("Requests", columns, rows)];
  }

  // Each table of groups ignores its own filter, so that the others stay in view.
  #without(filter) {
    const { outline, overview, picks } = this.screen;
    return chosenRequests(outline, overview.requests, { ...filtersOf(picks), ...filter });
  }

  #instances() {
    const { outline } = this.screen;
    const stays = this.#without({ instance: null }).flatMap((one) => instancesOf(one).map((id) => [id, one]));
    const rows = [...Map.groupBy(stays, ([id]) => id)].map(([id, own]) => {
      const requests = own.map(([, one]) => one);
      const hurt = requests.filter((one) => one.is_hurt && hurtOn(one) === id);
      const losses = lossesOf(requests).filter((loss) => loss.instance === id);
      return {
        ...outline.instances[id],
        requests,
        hurt,
        losses,
        prompts: requests.filter((one) => one.instance === id),
      };
    });
    const columns = [
      {
        title: ["instance"],
        of: (row) => row.name,
        text: (name, row) => link(`instance:${row.id}`, name),
        isText: true,
      },
      { title: ["version"], of: (row) => row.version, isText: true },
      ...this.#figures(),
      {
        title: ["pace", outline.pace_explained],
        of: (row) => row.pace,
        text: (pace, row) => `${row.pace_is_lower_bound ? "over " : "~"}${pace.toFixed(2)}`,
      },
    ];
    return this.#sorted("Instances", columns, rows, LOST[0]);
  }

  #labels() {
    const { outline, picks } = this.screen;
    const name = this.#label;
    if (!name)
      return emptyNote(
        "These requests have no labels that tell them apart. Any attribute of a request's span is one, such as user.id.",
      );
    const groups = Map.groupBy(
      this.#without({ labels: picks.labels.filter(([other]) => other !== name) }),
      labelReader(outline, name),
    );
    const rows = [...groups].map(([value, requests]) => ({
      value,
      requests,
      hurt: requests.filter((one) => one.is_hurt),
      losses: lossesOf(requests),
      prompts: requests,
    }));
    const columns = [
      {
        title: [name],
        of: (row) => row.value ?? "(none)",
        text: (text, row) => link(labelAction(name, row.value), text),
        isText: true,
      },
      ...this.#figures(),
    ];
    const choose = menu(
      "Label",
      outline.group_labels.map((one) => [one, one]),
      name,
      (one) => ((this.#label = one), this.show()),
    );
    return [choose, this.#sorted("Labels", columns, rows, COST[0])];
  }

  #figures() {
    const { outline } = this.screen;
    const weighed = (part, measure) => (row) => sum(part(row), (one) => one.weight * measure(one));
    const number = (title, part) => ({ title, of: weighed(part, () => 1), text: (_, row) => tally(part(row)) });
    const about = (text) => (value, row) => (row.requests.some((one) => one.weight > 1) ? "~" : "") + text(value);
    const latency = (name, share) => ({
      title: [`${outline.metrics[name][0]} p${100 * share}`, outline.metrics[name][1]],
      of: (row) => quantile(row.requests, METRICS[name].of, share),
      text: about(duration),
      target: outline.targets[METRICS[name].target],
    });
    const hasTargets = Object.keys(outline.targets).length > 0;
    return [
      number(["requests"], (row) => row.requests),
      {
        title: ["tokens in"],
        of: weighed(
          (row) => row.requests,
          (one) => one.input_tokens,
        ),
        text: about(whole),
      },
      latency("ttft", 0.5),
      latency("ttft", 0.99),
      latency("tpot", 0.5),
      hasTargets &&
        number(["missed", "Requests that missed a target, or got no answer."], (row) =>
          row.requests.filter((one) => one.has_missed),
        ),
      hasTargets &&
        this.screen.chosen.some((one) => one.is_undecided) &&
        number(UNDECIDED, (row) => row.requests.filter((one) => one.is_undecided)),
      number(HURT, (row) => row.hurt),
      {
        title: LOST,
        of: weighed(
          (row) => row.losses,
          (loss) => loss.ms,
        ),
        text: aboutDuration,
      },
      { title: COST, of: weighed((row) => row.prompts, harmMs), text: aboutDuration },
    ];
  }

  // Less the columns that no row has.
  #sorted(name, allColumns, rows, firstBy) {
    if (!rows.length)
      return this.screen.searched && name === "Requests" ? null : emptyNote("No request is in the selection.");
    const columns = allColumns.filter((column) => column && rows.some((row) => column.of(row) != null));
    const [title, isReversed] = this.#sorts[name] ?? [firstBy, false];
    const by = columns.find((column) => column.title[0] === title) ?? columns[0];
    const sign = Boolean(by.isText || by.isRising) !== isReversed ? 1 : -1;
    const compare = by.isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    const keyed = rows.map((row) => [by.of(row), row]);
    keyed.sort(([a], [b]) => (a == null) - (b == null) || (a == null ? 0 : sign * compare(a, b)));
    const header = (column) => {
      const [words, meaning] = column.title;
      const sort = () => ((this.#sorts[name] = [words, column === by && !isReversed]), this.show(this.#numRows));
      const order = column === by && (sign > 0 ? "ascending" : "descending");
      return el(
        "th",
        { class: column.isText && "tk-left", "aria-sort": order },
        el("button", { class: "tk-sort", title: meaning, "data-key": `${name} by ${words}`, onclick: sort }, words),
      );
    };
    const cell =
      (row) =>
      ({ of, text = String, isText, target }) => {
        const value = of(row);
        const isOver = value > target;
        return el(
          "td",
          { class: isText ? "tk-left" : isOver && "tk-over" },
          isOver && "✗ ",
          value == null ? "" : text(value, row),
        );
      };
    const body = keyed.slice(0, this.#numRows).map(([, row]) => el("tr", null, columns.map(cell(row))));
    const more =
      rows.length > this.#numRows &&
      button(`Show more ${name.toLowerCase()}`, () => this.show(this.#numRows + 5 * PAGE_ROWS));
    return [
      el(
        "div",
        { class: "tk-scroll" },
        el("table", { class: "tk-table tk-rows" }, el("tr", null, columns.map(header)), body),
      ),
      more,
    ];
  }
}
