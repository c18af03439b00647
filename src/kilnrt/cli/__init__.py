"""The `kilnrt` command. Commands import torch only when they run, which keeps `--help` quick."""

import os
import sys
from typing import Any

import typer

import kilnrt
from kilnrt.cli import bench, build, cache, compare, doctor, explain, flags, inspect, profile, refit, run
from kilnrt.core.errors import KilnError
from kilnrt.core.extras import needs
from kilnrt.reports.text import printable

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
    refit.refit,
    cache.cache,
    doctor.doctor,
):
    app.command()(_command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with needs("torch"):
            _dispatch(sys.argv[1:])
    except (KilnError, OSError, MemoryError) as error:
        print("error:", "\n".join(map(printable, (str(error) or "Out of memory.").split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, flags.WrongFlag) else 1)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print("Cancelled.", file=sys.stderr, flush=True)
            os._exit(_INTERRUPTED)  # Without waiting for a thread that is still inside TensorRT.
        raise


def _dispatch(arguments: list[str]) -> None:
    """A command is called directly: by way of the group, its `--help` would take a third longer."""
    group: Any = typer.main.get_command(app)
    name = arguments[0] if arguments else ""
    settings = {"help_option_names": ["--help", "-h"]}
    if name in group.commands:
        known = {other: _flags_of(command) for other, command in group.commands.items()}
        group.commands[name].main(flags.translate(arguments[1:], name, known), f"kilnrt {name}", **settings)
    elif name == "--version":
        print("kilnrt", kilnrt.__version__)
        sys.exit(0)
    elif name.startswith("--") and name != "--help":
        raise flags.WrongFlag(
            "Begin with a command, such as `kilnrt build` to save a model or `kilnrt bench` to time it."
        )
    else:
        group.main(arguments, "kilnrt", **settings)


def _flags_of(command: Any) -> list[str]:
    own = [name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)]
    inner = [name for part in getattr(command, "commands", {}).values() for name in _flags_of(part)]
    return [name for name in own + inner if name.startswith("--")]
