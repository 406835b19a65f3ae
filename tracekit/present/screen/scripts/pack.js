// Reads what pack.py wrote. Times are milliseconds since the run's origin.

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const tables = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  return new Pack(Object.fromEntries(Object.entries(tables).map(([name, columns]) => [name, asRows(columns)])));
}

function asRows(columns) {
  const rows = Object.values(columns)[0].map(() => ({}));
  for (const [header, values] of Object.entries(columns)) {
    const name = header.replace(/^\+/, "").replace(/_ns$/, "_ms");
    const divisor = name.endsWith("_ms") ? 1000 : 0;
    let total = 0;
    values.forEach((stored, index) => {
      const value = header[0] === "+" ? (total += stored) : stored;
      rows[index][name] = divisor && value != null ? value / divisor : value;
    });
  }
  if ("end_ns" in columns) for (const row of rows) row.end_ms = Math.round(1000 * (row.start_ms + row.end_ms)) / 1000;
  return rows;
}

const tableOf = (step) => (step.is_batch ? "batches" : "steps");

class Pack {
  #indexes = new Map();
  #allSteps;

  constructor(tables) {
    this.#allSteps = tables.steps ?? [];
    const { steps = [], batches = [] } = Object.groupBy(this.#allSteps, tableOf);
    this.tables = { ...tables, steps, batches };
    this.requests = tables.requests;
  }

  where(table, column, value) {
    const name = `${table}.${column}`;
    if (!this.#indexes.has(name))
      this.#indexes.set(
        name,
        Map.groupBy(this.tables[table], (row) => row[column]),
      );
    return this.#indexes.get(name).get(value) ?? [];
  }

  request = (number) => this.where("requests", "request_no", number)[0];
  of = (table, request) => this.where(table, "request_no", request.request_no);
  shares = (step) => this.where("shares", "step_no", step.step_no);
  step = (number) => this.#allSteps.find((step) => step.step_no <= number && number < step.step_no + step.num_steps);

  // The steps or pauses of an instance that overlap a time, and the one before them.
  during(table, instance, [since, until]) {
    const rows = this.where(table, "instance", instance);
    let [first, beyond] = [0, rows.length];
    while (first < beyond) {
      const middle = (first + beyond) >> 1;
      if (rows[middle].end_ms > since) beyond = middle;
      else first = middle + 1;
    }
    while (beyond < rows.length && rows[beyond].start_ms < until) beyond++;
    return Object.assign(rows.slice(first, beyond), { before: rows[first - 1] });
  }
}

// As `spellings` in ledger/scope.py, but a part of an id will do.
function requestsCalled(requests, text) {
  const typed = text.trim().toLowerCase();
  const hex = typed.match(/^[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}$/)?.[1] ?? typed;
  const named = requests.filter((one) => one.request_id != null);
  const exact = named.filter(
    (one) => one.request_id === text.trim() || one.span_id === hex || one.trace_id === hex.padStart(32, "0"),
  );
  // A few digits are in most trace ids by chance.
  const inHex = (one) => hex.length >= 6 && (one.trace_id.includes(hex) || one.span_id.includes(hex));
  return exact.length ? exact : named.filter((one) => one.request_id.toLowerCase().includes(typed) || inHex(one));
}

// As `quantile_cont` would give if each request had `weight` rows.
function quantile(requests, measure, share) {
  const known = requests.filter((one) => measure(one) != null).sort((a, b) => measure(a) - measure(b));
  if (!known.length) return null;
  const place = share * (sum(known, (one) => one.weight) - 1);
  const at = (rank, seen = 0) => measure(known.find((one) => (seen += one.weight) > rank) ?? known.at(-1));
  const [low, high] = [at(Math.floor(place)), at(Math.ceil(place))];
  return low + (place % 1) * (high - low);
}
