"""A server's URL in place of a trace."""

import logging
import tempfile
from pathlib import Path
from threading import Event

from tracekit.sources.series.reading import Found, read_series

SCRAPE_S, _EVERY_S = 20, 1

_logger = logging.getLogger(__name__)


def is_server(trace: str) -> bool:
    return trace.lower().startswith(("http://", "https://"))


def read_server(url: str) -> Found:
    from tracekit.transport.scrape import scraping  # It is slow to import.

    with tempfile.TemporaryDirectory(prefix="tracekit-") as folder:
        with scraping([url], out := Path(folder, "metrics.prom")) as scraper:
            _logger.warning("reading /metrics for %d s. For longer, or to keep it, use `tracekit scrape`", SCRAPE_S)
            scraper.run(Event(), _EVERY_S, SCRAPE_S)
        found = read_series(out)
    found.problems += filter(None, [scraper.trouble])
    return found
