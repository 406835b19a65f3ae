// One request's life in words, as story.py tells it in a terminal, with links.

const WORTH_TELLING_SHARE = 0.01;
const [MOST_TOLD, MOST_LABELS_TOLD] = [3, 8];

function story({ outline, clock }, { request, pack, pieces, worstGap }) {
  const about = (isEstimate) => (isEstimate ? "about " : "");
  const notable = (entries, measure) =>
    entries
      .filter((one) => measure(one) >= WORTH_TELLING_SHARE * sum(entries, measure))
      .sort((a, b) => measure(b) - measure(a));
  const stage = (name) =>
    listed(
      notable(
        pack.of("ledger", request).filter((one) => one.stage === name),
        (one) => one.booked_ms,
      )
        .sort((a, b) => Object.keys(outline.colours).indexOf(a.phase) - Object.keys(outline.colours).indexOf(b.phase))
        .map((one) => `${about(one.is_estimate)}${duration(one.booked_ms)} ${outline.phase_clauses[one.phase]}`),
    );
  const sender = (number) => {
    const other = pack.request(number);
    const who = outline.sender_label && other && labelReader(outline, outline.sender_label)(other);
    const facts = [
      other?.input_tokens != null && counted(other.input_tokens, "token"),
      who && `${outline.sender_label}=${who}`,
    ].filter(Boolean);
    return [requestLink(other), facts.length > 0 && ` (${facts.join(", ")})`];
  };
  const [first, later] = instancesOf(request).map((id) => outline.instances[id]);
  const labels = outline.label_names
    .map((name, index) => [name, request[`label_${index}`]])
    .filter(([, value]) => value != null);
  const waits = pack.of("queue_reasons", request);
  const isQueueEstimated = pack.of("ledger", request).some((one) => one.phase === "queue" && one.is_estimate);
  const reasons = notable(waits, (one) => one.waited_ms).map(
    (one) =>
      `${duration(one.waited_ms)} ${outline.queue_reasons[one.reason] ?? `for a reason of the engine's own (${one.reason})`}`,
  );
  const inGap =
    worstGap && pieces.filter((piece) => piece.end_ms > worstGap.start_ms && piece.start_ms < worstGap.end_ms);
  const [culprit] = culpritsOf(pack, request, inGap ?? pieces);
  const gapWords = `Its worst gap was ${duration(request.worst_gap_ms)}`;
  const evictions = pack.of("preemptions", request);
  const displacer = (one) =>
    one.by_request == null
      ? ""
      : one.by_request === request.request_no
        ? " by its own growth"
        : [" by ", requestLink(pack.request(one.by_request))];
  const harms = [
    request.stalled_ms > 0 && `stalled other streams by about ${duration(request.stalled_ms)}`,
    request.delayed_ms > 0 && `kept queued requests waiting for about ${duration(request.delayed_ms)}`,
  ].filter(Boolean);
  return [
    request.is_hurt &&
      el(
        "b",
        null,
        request.has_missed && request.status === "ok" && "It missed a target. ",
        request.lost_ms > 0 && [
          `It lost about ${duration(request.lost_ms)} to: `,
          term(outline.causes[request.cause]),
          ".",
        ],
      ),
    [
      `It arrived${first.method === "client" ? "" : ` on ${first.name}`} at ${clock.time(request.start_ms, 1)} ${clock.zone}, with `,
      request.input_tokens == null ? "a prompt of unknown length" : counted(request.input_tokens, "prompt token"),
      request.cached_tokens > 0 && `, ${whole(request.cached_tokens)} of them cached`,
      later ? `, and went on to ${later.name}.` : ".",
      request.remote_tokens > 0 && ` A KV connector supplied ${counted(request.remote_tokens, "token")}.`,
      request.lost_tokens > 0 &&
        ` The cache could have supplied ${whole(request.lost_tokens)} more (${request.miss_reason}).`,
    ],
    labels.length > 0 && [
      "It had ",
      listed(
        labels.slice(0, MOST_LABELS_TOLD).map(([name, value]) => link(labelAction(name, value), `${name}=${value}`)),
      ),
      ".",
    ],
    reasons.length > 0 && [
      `It queued for ${about(isQueueEstimated)}${duration(sum(waits, (one) => one.waited_ms))}: `,
      listed(reasons),
      ".",
    ],
    request.ttft_ms != null
      ? [`Its first token came after ${duration(request.ttft_ms)}: `, stage("ttft"), "."]
      : request.output_tokens > 0 && "The time of its first token is not in the trace.",
    request.tpot_ms != null && [
      `It streamed ${counted(request.output_tokens - 1, "more token")}, ${duration(request.tpot_ms)} apart on average: `,
      stage("stream"),
      ".",
    ],
    request.worst_gap_ms != null
      ? [
          worstGap?.step ? link(stepAction(worstGap.step), gapWords) : gapWords,
          culprit && [`; about ${duration(culprit[1])} of it was the prompt of `, sender(culprit[0])],
          ".",
        ]
      : culprit && [
          `Single gaps are not recorded. The prompt that cost it most, about ${duration(culprit[1])}, was that of `,
          sender(culprit[0]),
          ".",
        ],
    ...evictions
      .slice(0, MOST_TOLD)
      .map((one) => [
        "It was preempted",
        displacer(one),
        ` for ${duration(lengthMs(one))}`,
        one.discarded_tokens > 0 && `, losing the KV of ${counted(one.discarded_tokens, "token")}`,
        ".",
      ]),
    evictions.length > MOST_TOLD && `It was preempted ${counted(evictions.length - MOST_TOLD, "more time")}.`,
    `${request.status === "unfinished" ? "It was still open" : `It ended (${request.status})`} after ${duration(lengthMs(request))}.`,
    request.client_status &&
      first.method !== "client" &&
      `Its client saw ${request.client_ttft_ms == null ? "no token" : `a first token after ${duration(request.client_ttft_ms)}`}, and an end (${request.client_status}) after ${duration(request.client_e2e_ms)}.`,
    harms.length > 0 && ["In all, its prompt ", listed(harms), "."],
  ].filter((line) => line && line.textContent !== "");
}
