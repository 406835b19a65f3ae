"""The `tracekit` command. See docs/commands.md."""

import logging
import sys

import typer

from instrumented_engine import EngineError
from tracekit.cli import analyse, demo, run, sizing
from tracekit.cli.terminal import warn
from tracekit.errors import TracekitError

app = typer.Typer(
    help="Find out why an LLM request was slow, and which request made it so. Start with: tracekit demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    run.run,
    run.scenarios,
    analyse.diagnose,
    analyse.requests,
    analyse.blame,
    analyse.compare,
    sizing.capacity,
    sizing.kv,
    analyse.ingest,
):
    app.command()(command)


def main() -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    try:
        app(prog_name="tracekit")
    except (TracekitError, EngineError) as error:
        warn(f"error: {' '.join(str(error).splitlines())}")
        sys.exit(2)
