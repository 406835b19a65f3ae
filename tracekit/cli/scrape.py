"""`tracekit scrape`: servers' /metrics for a while, as a file."""

import math
import shlex
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from tracekit.cli.options import AsJson
from tracekit.cli.terminal import say, show_command, show_json, warn
from tracekit.errors import TracekitError
from tracekit.present.numbers import count
from tracekit.store.progress import working


def scrape(
    urls: Annotated[list[str], typer.Argument(metavar="URL...", help="Each server, such as http://127.0.0.1:8000.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write. An earlier scrape is added to.")],
    for_s: Annotated[float, typer.Option(min=0, help="How long. Ctrl-C ends it sooner, and keeps the file.")] = 60,
    every_s: Annotated[float, typer.Option(min=0.05, max=3600, help="The time between readings.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Read the /metrics of vLLM, SGLang, llama.cpp or our server for a while, as a file to diagnose."""
    from tracekit.transport.scrape import scraping  # It is slow to import.

    if math.isnan(for_s + every_s):
        raise TracekitError("--for-s and --every-s take a number of seconds")
    with scraping(urls, out) as scraper, working(f"Reading /metrics for {for_s:g} s"), suppress(KeyboardInterrupt):
        scraper.run(Event(), every_s, for_s)
    if scraper.trouble:
        warn(f"warning: {scraper.trouble}")
    if as_json:
        show_json({"file": str(out), "samples": scraper.samples})
        return
    say(f"Wrote {count(scraper.samples, 'sample')} to {out}. Next:")
    show_command(f"tracekit diagnose {shlex.quote(str(out))}")
