"""Reads servers' /metrics again and again into one file, each sample with its server and its time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Event
from typing import IO

from instrumented_engine.telemetry.appending import packed_for
from tracekit.errors import TracekitError
from tracekit.formats.metric_pages import labels_of, plain_name, sample_key
from tracekit.formats.sniffing import sniff
from tracekit.formats.text_lines import text_lines
from tracekit.sources.series import METRIC_NAMES, PAGE_SIGN, SERIES_SOURCES
from tracekit.transport.pull.client import Client, Refusal

_PATH = "/metrics"
_HOW = " ".join(source.get_metrics for source in SERIES_SOURCES if source.get_metrics)


class Scraper:
    """It reads each server once as it is made, so that a wrong address fails at once. Later failures are counted."""

    def __init__(self, clients: Sequence[Client], file: IO[bytes], file_name: str) -> None:
        self._clients, self._file, self._file_name = clients, file, file_name.lower()
        self.samples, self._failures = 0, list[str]()
        for client in clients:
            self._write(_first_page(client))

    def run(self, stop: Event, every_s: float, for_s: float = float("inf")) -> None:
        """The last pages are read after the end, so that they count all that happened."""
        end_s = time.monotonic() + for_s
        with ThreadPoolExecutor(len(self._clients)) as pool:
            is_last = False
            while not is_last:
                left_s = end_s - time.monotonic()
                is_last = stop.wait(max(min(every_s, left_s), 0)) or left_s <= every_s
                for lines in pool.map(self._next_page, self._clients):
                    self._write(lines)

    @property
    def trouble(self) -> str | None:
        return (
            f"{len(self._failures):,} readings of /metrics failed. The last: {self._failures[-1]}"
            if self._failures
            else None
        )

    def _next_page(self, client: Client) -> list[str]:
        try:
            return _page(client)
        except TracekitError as error:
            self._failures.append(str(error))
            return []

    def _write(self, lines: list[str]) -> None:
        self._file.write(packed_for(self._file_name, "".join(lines).encode()))
        self._file.flush()
        self.samples += len(lines)


@contextmanager
def scraping(urls: Sequence[str], out: Path, headers: Mapping[str, str] | None = None) -> Iterator[Scraper]:
    """Appends to `out`, so that what an earlier or an interrupted scrape wrote is kept."""
    if out.is_file() and out.stat().st_size and not _is_scraped(out):
        raise TracekitError(f"{out} exists and is not from a scrape; it was left as it is")
    was_there = out.exists()
    with ExitStack() as stack:
        clients = [stack.enter_context(closing(Client(_server(url), 0, headers))) for url in dict.fromkeys(urls)]
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            yield Scraper(clients, stack.enter_context(out.open("ab")), out.name)
        except OSError as error:
            raise TracekitError(f"cannot write {out}: {error.strerror}") from error
        finally:
            if not was_there and out.is_file() and not out.stat().st_size:
                out.unlink()


@contextmanager
def scraping_meanwhile(url: str, out: Path, headers: Mapping[str, str]) -> Iterator[Scraper]:
    stop = Event()
    with scraping([url], out, headers) as scraper, ThreadPoolExecutor(1) as pool:
        running = pool.submit(scraper.run, stop, 1)
        try:
            yield scraper
        finally:
            stop.set()
        running.result()


def _server(url: str) -> str:
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    return url.rstrip("/").removesuffix(_PATH).removesuffix("/v1")


def _is_scraped(path: Path) -> bool:
    sample = labels_of(next(text_lines(sniff(path), []), ""))
    return sample is not None and "instance" in sample[1]


def _first_page(client: Client) -> list[str]:
    try:
        lines = _page(client)
    except Refusal as refusal:
        raise refusal if refusal.is_about_access else TracekitError(f"{refusal}. {_HOW}") from None
    if not any(map(PAGE_SIGN.match, lines)):
        raise TracekitError(
            f"{client.name}{_PATH} has no metric of an LLM engine. If that is Prometheus, Jaeger, Tempo or ClickHouse, "
            f"fetch a window with: tracekit pull {client.name} --since 15m --out FILE"
        )
    return lines


def _page(client: Client) -> list[str]:
    try:
        text = client.read(_PATH).decode(errors="replace")
    except Refusal as refusal:
        if refusal.status != 307:
            raise
        text = client.read(f"{_PATH}/").decode(errors="replace")  # SGLang's has moved there.
    at_ms, target = time.time_ns() // 10**6, {"instance": client.name.partition("://")[2]}
    found = (
        labels_of(line)
        for line in text.splitlines()
        if plain_name(line.partition("{")[0].partition(" ")[0]) in METRIC_NAMES
    )
    return [f"{sample_key(name, target | labels)} {value} {at_ms}\n" for name, labels, value in filter(None, found)]
