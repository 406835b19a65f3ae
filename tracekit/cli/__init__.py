"""The `tracekit` command. See docs/commands.md."""

import logging
import sys

import typer

from instrumented_engine import EngineError
from tracekit.cli import (
    analyse,
    collect,
    comparing,
    demo,
    export,
    incidents,
    load,
    planning,
    predicting,
    pull,
    run,
    samples,
    scrape,
    serve,
    sizing,
    viewing,
    watch,
)
from tracekit.cli.terminal import WarningHandler, warn
from tracekit.errors import TracekitError

_BROKEN_PIPE = 141

app = typer.Typer(
    help="Find out why an LLM request was slow, and which request made it so. Start with: tracekit demo",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    run.run,
    serve.serve,
    load.load,
    run.scenarios,
    samples.samples,
    analyse.diagnose,
    incidents.incidents,
    watch.watch,
    analyse.requests,
    analyse.blame,
    comparing.compare,
    predicting.whatif,
    predicting.sweep,
    planning.plan,
    viewing.report,
    viewing.lab,
    sizing.capacity,
    sizing.kv,
    pull.pull,
    analyse.ingest,
    export.export,
    collect.collect,
    scrape.scrape,
):
    app.command()(command)


def main() -> None:
    logging.basicConfig(handlers=[WarningHandler()], format="warning: %(message)s", level=logging.WARNING)
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="tracekit", standalone_mode=False) or 0
    except SystemExit:
        code = _BROKEN_PIPE  # typer and rich would exit with 1, which means a failed gate.
    except (TracekitError, EngineError, typer.TyperException) as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        warn(f"error: {' '.join(message.splitlines())}")
        code = 2
    sys.exit(code)
