"""llama.cpp's /metrics, and the lines that its server logs as each request takes and leaves a slot.

The log does not say when a request arrived. But its task id was drawn then, from a counter that also ticks once a
step. So the id, set against the steps that earlier requests are known to have run, tells how long it waited at least.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from math import inf, isnan, nan

import numpy as np

from tracekit.formats.log_lines import LogLine
from tracekit.model.series import Count, Gauge, Spread
from tracekit.sources.series.source import LogFormat, Reading, SeriesSource, Values, find, picks
from tracekit.sources.source import Engine

_UPTIME = re.compile(r"(\d+)\.(\d\d)\.(\d{3})\.(\d{3}) ")
_TASK = re.compile(r"id +\d+ \| task (\d+) \|")
_TIMING = re.compile(r"(prompt )?eval time = +([\d.]+) ms / +(\d+) (?:tokens|runs)")
_READING_EVERY_S = 2


@dataclass
class _Task:
    id: int
    launch_tick: float
    launch_s: float
    arrival_s: float
    end_s: float = nan
    prefill_s: float = 0
    decode_s: float = 0
    input_tokens: float = 0
    output_tokens: float = 0
    accepted_tokens: float = 0
    drafted_tokens: float = nan


class _Server:
    """One life of it. Without times in the log, the clock runs on the requests' own lengths, and skips idleness."""

    def __init__(self, now_s: float, slots: float) -> None:
        self.slots, self.now_s, self.tasks = slots, now_s, list[_Task]()
        self._open: dict[int, _Task] = {}
        self._timed: _Task | None = None
        self._leaving: _Task | None = None
        self._is_timed = False
        self._ticks, self._ticks_s = [0.0], [now_s]
        self._handed_over_by_s = -1.0

    def read(self, text: str, at_s: float | None) -> None:
        named = _TASK.search(text)
        task = self._open.get(int(named[1])) if named else self._timed
        if named and task is not self._leaving:
            self.settle()
        self.now_s, self._is_timed = max(at_s or 0, self.now_s), self._is_timed or at_s is not None
        if timing := _TIMING.search(text):
            if task and timing[1]:
                task.prefill_s, task.input_tokens = float(timing[2]) / 1000, int(timing[3])
            elif task:
                task.decode_s, task.output_tokens = float(timing[2]) / 1000, int(timing[3])
        elif "draft acceptance" in text and task:
            task.accepted_tokens, task.drafted_tokens = find(r"(\d+) accepted", text), find(r"(\d+) generated", text)
        elif named and "processing task" in text:
            self._launch(int(named[1]))
        elif task and "stop processing" in text:
            self._leaving = task
        elif named:
            self._timed = task

    def _launch(self, task_id: int) -> None:
        tick, arrival_s = self._ticks[-1], self.now_s
        took_the_last_slot = len(self._open) + 1 >= self.slots or isnan(self.slots)
        if took_the_last_slot and task_id < tick:
            arrival_s = self._ticks_s[min(bisect_left(self._ticks, task_id), len(self._ticks) - 1)]
        # Other calls draw ids too, so a long backlog seems to shrink. One that took a slot as it was freed had waited.
        if took_the_last_slot and self._is_timed and self._open and self.now_s < self._handed_over_by_s:
            arrival_s = min(arrival_s, (self.tasks[-1].launch_s + self.now_s) / 2)
        self._tick(max(tick, task_id) + 1)
        self.tasks.append(_Task(task_id, self._ticks[-1], self.now_s, arrival_s))
        self._open[task_id] = self.tasks[-1]

    def settle(self) -> None:
        """Ends the task that has left its slot. Older builds print its timings only after that."""
        task, self._leaving = self._leaving, None
        if task is None:
            return
        if not self._is_timed:
            self.now_s = max(self.now_s, task.launch_s + task.prefill_s + task.decode_s)
        task.end_s, steps = self.now_s, max(task.output_tokens - task.accepted_tokens, 1)
        self._handed_over_by_s = self.now_s + task.decode_s / steps / 4
        self._tick(task.launch_tick + steps - 1)
        del self._open[task.id]

    def _tick(self, tick: float) -> None:
        self._ticks.append(max(tick, self._ticks[-1]))
        self._ticks_s.append(self.now_s)


def _read_log(lines: list[LogLine]) -> list[Reading]:
    servers, origin_s = [_Server(next((line.at_s for line in lines if line.at_s), 0), nan)], 0.0
    for text, at_s, *_wrapping in lines:
        if not isnan(slots := find(r"n_slots = (\d+)", text)):
            servers[-1].settle()
            origin_s = servers[-1].now_s
            servers.append(_Server(at_s or origin_s, slots))
        if at_s is None and (uptime := _UPTIME.match(text)):
            minutes, seconds, milli, micro = map(int, uptime.groups())
            at_s = origin_s + 60 * minutes + seconds + milli / 1e3 + micro / 1e6
        servers[-1].read(text, at_s)
    servers[-1].settle()
    return [reading for server in servers if server.tasks for reading in _readings(server)]


def _readings(server: _Server) -> list[Reading]:
    ended = [task for task in server.tasks if not isnan(task.end_s)]
    # One that has no end was cancelled, or cut off with the log.
    times_s = np.sort([[task.arrival_s, task.launch_s, task.end_s] for task in ended], axis=0).reshape(-1, 3).T
    marks = {
        mark
        for task in ended
        for mark in range(int(task.arrival_s // _READING_EVERY_S), int(task.end_s // _READING_EVERY_S) + 1)
    }
    moments_s = (np.array(sorted(marks)) + 1.0) * _READING_EVERY_S
    arrived, launched, left = (np.searchsorted(times, moments_s, side="right") for times in times_s)
    gauges = [
        Reading(at_s, {Gauge.WAITING: waiting, Gauge.RUNNING: running}, length_s=_READING_EVERY_S)
        for at_s, waiting, running in zip(moments_s, arrived - launched, launched - left, strict=True)
    ]
    readings = sorted([*gauges, *map(_ending, ended)], key=lambda reading: reading.at_s or 0)
    return [Reading(None, {Gauge.MAX_SEQS: server.slots}), *readings]


def _ending(task: _Task) -> Reading:
    queue_s, gaps = task.launch_s - task.arrival_s, max(task.output_tokens - 1, 0)
    e2e_s, ttft_s, unseen_s = task.end_s - task.arrival_s, queue_s + task.prefill_s, inf if queue_s else 0
    observed = {Spread.E2E: (e2e_s, e2e_s + unseen_s)}
    if task.output_tokens:
        observed |= {Spread.TTFT: (ttft_s, ttft_s + unseen_s), Spread.PREFILL: (task.prefill_s, task.prefill_s)}
    if gaps:
        observed[Spread.TPOT] = (task.decode_s / gaps, task.decode_s / gaps)
    counts: Values = {
        Count.REQUESTS: 1,
        Count.ABORTED: not task.output_tokens,
        Count.INPUT_TOKENS: task.input_tokens,
        Count.OUTPUT_TOKENS: task.output_tokens,
        Count.ACCEPTED_TOKENS: task.accepted_tokens,
        Count.DRAFTED_TOKENS: task.drafted_tokens,
        Count.GAPS: gaps,
        Count.GAP_S: task.decode_s,
        Count.QUEUE_S: queue_s,
        Count.PREFILL_S: task.prefill_s,
        Count.DECODE_S: task.decode_s,
        Count.TTFT_S: ttft_s,
        Count.E2E_S: e2e_s,
    }
    return Reading(task.end_s, counts, observed)


SOURCE = SeriesSource(
    engine=Engine(
        name="llamacpp",
        title="llama.cpp",
        flags={"max_seqs": "--parallel", "token_budget": "--batch-size", "num_blocks": "--ctx-size"},
    ),
    prefix="llamacpp_",
    metrics={
        Gauge.RUNNING: picks("llamacpp_requests_processing"),
        Gauge.WAITING: picks("llamacpp_requests_deferred"),
        Count.INPUT_TOKENS: picks("llamacpp_prompt_tokens_total"),
        Count.OUTPUT_TOKENS: picks("llamacpp_tokens_predicted_total"),
        Count.STEPS: picks("llamacpp_n_decode_total"),
        Count.GAPS: picks("llamacpp_tokens_predicted_total"),
        Count.GAP_S: picks("llamacpp_tokens_predicted_seconds_total"),
        Count.PREFILL_S: picks("llamacpp_prompt_seconds_total"),
        Count.DECODE_S: picks("llamacpp_tokens_predicted_seconds_total"),
    },
    waits_only_for_slots=True,
    log=LogFormat(
        sign=re.compile(
            r"print_timing: id|\| (?:processing task|stop processing)|eval time = |n_slots = |draft acceptance"
        ),
        read=_read_log,
        estimated=frozenset({Gauge.WAITING, Count.QUEUE_S, Count.TTFT_S, Count.E2E_S}),
    ),
    get_metrics="Start llama-server with --metrics.",
    get_spans="It writes no spans, but tracekit load --url URL --scrape --out load.jsonl times every token and keeps "
    "the server's own timings.",
)
