// One request's life in words, as story.py tells it in a terminal, with links.

const WORTH_TELLING_SHARE = 0.01;
const [MOST_TOLD, MOST_LABELS_TOLD] = [3, 8];
const TARGET_METRICS = { ttft: "ttft", tpot: "tpot", itl: "worst_gap" };

const aboutIf = (isEstimate) => (isEstimate ? "about " : "");

// A list of sentences, each of text and links.
function story(screen, life) {
  const parts = [tellLoss, tellArrival, tellLabels, tellQueue, tellTokens, tellWorstGap, tellPreemptions, tellEnd];
  return parts.flatMap((tell) => tell(screen, life)).filter(Boolean);
}

function worthTelling(entries, measure, leastShare = WORTH_TELLING_SHARE) {
  const leastMs = leastShare * sum(entries, measure);
  return entries.filter((one) => measure(one) >= leastMs).sort((a, b) => measure(b) - measure(a));
}

function tellLoss({ outline }, { request }) {
  const missed = Object.entries(TARGET_METRICS)
    .filter(([target]) => request[`missed_${target}`])
    .map(([target, metric]) => `${outline.metrics[metric][0].toLowerCase()} (${duration(outline.targets[target])})`);
  const byCause = [...Map.groupBy(request.losses ?? [], (loss) => loss.cause)];
  const losses = worthTelling(
    byCause.map(([cause, own]) => [cause, sum(own, (loss) => loss.ms)]),
    ([, ms]) => ms,
    0.1,
  );
  const lost = losses.map(([cause, ms]) => [`about ${duration(ms)} to “`, term(outline.causes[cause]), "”"]);
  const sentences = [
    missed.length > 0 && ["It missed the target for ", listed(missed), ". "],
    lost.length > 0 && ["It lost ", listed(lost), "."],
  ];
  return [sentences.some(Boolean) && el("b", null, sentences)];
}

function tellArrival({ outline, clock }, { request }) {
  const [first, later] = instancesOf(request).map((id) => outline.instances[id]);
  const where = first.method === "client" ? "" : ` on ${first.name}`;
  const sentence = [
    `It arrived${where} at ${clock.time(request.start_ms, 1)} ${clock.zone}, with `,
    request.input_tokens == null ? "a prompt of unknown length" : counted(request.input_tokens, "prompt token"),
    request.cached_tokens > 0 && `, ${whole(request.cached_tokens)} of them cached`,
    later ? `, and went on to ${later.name}.` : ".",
    request.remote_tokens > 0 && ` A KV connector supplied ${counted(request.remote_tokens, "token")}.`,
    request.lost_tokens > 0 &&
      ` The cache could have supplied ${whole(request.lost_tokens)} more (${request.miss_reason}).`,
  ];
  return [sentence];
}

function tellLabels({ outline }, { request }) {
  const labels = outline.label_names
    .map((name, index) => [name, request[`label_${index}`]])
    .filter(([, value]) => value != null)
    .map(([name, value]) => link(labelAction(name, value), `${name}=${value}`));
  if (labels.length > MOST_LABELS_TOLD) labels.push(counted(labels.splice(MOST_LABELS_TOLD).length, "more label"));
  return [labels.length > 0 && ["It had ", listed(labels), "."]];
}

function tellQueue({ outline }, { request, pack }) {
  const waits = pack.of("queue_reasons", request);
  const isEstimate = pack.of("ledger", request).some((one) => one.phase === "queue" && one.is_estimate);
  const why = (reason) => outline.queue_reasons[reason] ?? `for a reason of the engine's own (${reason})`;
  const reasons = worthTelling(waits, (one) => one.waited_ms).map(
    (one) => `${duration(one.waited_ms)} ${why(one.reason)}`,
  );
  const total = aboutIf(isEstimate) + duration(sum(waits, (one) => one.waited_ms));
  return [reasons.length > 0 && [`It queued for ${total}: `, listed(reasons), "."]];
}

function tellTokens({ outline }, { request, pack }) {
  const order = Object.keys(outline.colours);
  function phasesIn(stage) {
    const entries = pack.of("ledger", request).filter((one) => one.stage === stage);
    const told = worthTelling(entries, (one) => one.booked_ms).sort(
      (a, b) => order.indexOf(a.phase) - order.indexOf(b.phase),
    );
    return listed(
      told.map((one) => `${aboutIf(one.is_estimate)}${duration(one.booked_ms)} ${outline.phase_clauses[one.phase]}`),
    );
  }
  const later = counted(request.output_tokens - 1, "more token");
  return [
    request.ttft_ms != null
      ? [`Its first token came after ${duration(request.ttft_ms)}: `, phasesIn("ttft"), "."]
      : request.output_tokens > 0 && "The time of its first token is not in the trace.",
    request.tpot_ms != null && [
      `It streamed ${later}, ${duration(request.tpot_ms)} apart on average: `,
      phasesIn("stream"),
      ".",
    ],
  ];
}

function tellWorstGap({ outline }, { request, pack, pieces, worstGap }) {
  const isInGap = (piece) => !worstGap || (piece.end_ms > worstGap.start_ms && piece.start_ms < worstGap.end_ms);
  const culprits = culpritsOf(pack, request, pieces.filter(isInGap));
  const [culpritNo, costMs] = culprits[0] ?? [];
  const who = culprits.length > 0 && withSender(outline, pack.request(culpritNo));
  if (request.worst_gap_ms == null) {
    return [
      who && [
        `Single gaps are not recorded. The prompt that cost it most, about ${duration(costMs)}, was that of `,
        who,
        ".",
      ],
    ];
  }
  const words = `Its worst gap was ${duration(request.worst_gap_ms)}`;
  const prompts =
    culprits.length > 1 ? `${counted(culprits.length, "prompt")}, the longest that of ` : "the prompt of ";
  const behind = who && [`; about ${duration(sum(culprits, ([, ms]) => ms))} of it was ${prompts}`, who];
  return [[worstGap?.step ? link(stepAction(worstGap.step), words) : words, behind, "."]];
}

function withSender(outline, request) {
  const label = outline.sender_label;
  const sender = request && label && labelReader(outline, label)(request);
  const facts = [
    request?.input_tokens != null && counted(request.input_tokens, "token"),
    sender && `${label}=${sender}`,
  ];
  return [requestLink(request), facts.some(Boolean) && ` (${facts.filter(Boolean).join(", ")})`];
}

function tellPreemptions(_, { request, pack }) {
  const evictions = pack.of("preemptions", request);
  const displacer = (number) => (number === request.request_no ? "its own growth" : requestLink(pack.request(number)));
  const told = evictions
    .slice(0, MOST_TOLD)
    .map((one) => [
      "It was preempted",
      one.by_request != null && [" by ", displacer(one.by_request)],
      ` for ${duration(lengthMs(one))}`,
      one.discarded_tokens > 0 && `, losing the KV of ${counted(one.discarded_tokens, "token")}`,
      ".",
    ]);
  return [
    ...told,
    evictions.length > MOST_TOLD && `It was preempted ${counted(evictions.length - MOST_TOLD, "more time")}.`,
  ];
}

function tellEnd({ outline }, { request }) {
  const ending = request.status === "unfinished" ? "It was still open" : `It ended (${request.status})`;
  const seen = request.client_ttft_ms == null ? "no token" : `a first token after ${duration(request.client_ttft_ms)}`;
  const hasClient = request.client_status != null && outline.instances[request.instance].method !== "client";
  const harms = [
    request.stalled_ms > 0 && `stalled other streams by about ${duration(request.stalled_ms)}`,
    request.delayed_ms > 0 && `kept queued requests waiting for about ${duration(request.delayed_ms)}`,
  ].filter(Boolean);
  return [
    `${ending} after ${duration(lengthMs(request))}.`,
    hasClient &&
      `Its client saw ${seen}, and an end (${request.client_status}) after ${duration(request.client_e2e_ms)}.`,
    harms.length > 0 && ["In all, its prompt ", listed(harms), "."],
  ];
}
