"""The `kilnrt` command. Commands import torch only when they run, which keeps `--help` quick."""

import os
import sys

import typer

from kilnrt.cli import bench, build, compare, doctor, explain, inspect, profile, run
from kilnrt.core.errors import KilnError
from kilnrt.reports.table import printable

_INTERRUPTED = 130

app = typer.Typer(
    help="Compile a trained model into the fastest GPU program that still gives its answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    build.build,
    run.run,
    bench.bench,
    profile.profile,
    inspect.inspect,
    explain.explain,
    compare.compare,
    doctor.doctor,
):
    app.command()(_command)


def main() -> None:
    try:
        app()
    except KilnError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print("Cancelled.", file=sys.stderr, flush=True)
            os._exit(_INTERRUPTED)  # Without waiting for a thread that is still inside TensorRT.
        raise
