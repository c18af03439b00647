"""`kilnrt compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import kilnrt
from kilnrt.cli import array_files, common, running
from kilnrt.core.errors import InputError


def compare(
    model: Annotated[str, Argument(help="The source, as for `kilnrt build`.")],
    file: Annotated[Path, Argument(help="The .kiln file.")],
    data: common.InputFile = None,
    shapes: common.Shapes = None,
    minimal: Annotated[
        Path | None, Option(help="A .pt2 file for the fewest layers that still fail. Their inputs go beside it.")
    ] = None,
    every_layer: Annotated[bool, Option("--all", help="List every layer.")] = False,
    device: common.DeviceName = None,
    json: common.Json = False,
) -> None:
    """Compare a .kiln file with its source, layer by layer. The status is 1 if the results differ."""
    from kilnrt.compiled.comparing import as_arguments
    from kilnrt.ir.tensors import to_tensor

    arrays = array_files.read_arrays(data) if data else None
    with common.results_only_on_stdout():
        fast = kilnrt.load(file, device=device)
        if not isinstance(fast, kilnrt.CompiledModel):
            raise InputError(f"{file} is a plain engine, which holds no graph to compare. Give a .kiln file.")
        given = running.synthetic_inputs(fast, shapes) if arrays is None else array_files.in_order(arrays, fast)
        inputs, kwargs = as_arguments(fast, [to_tensor(array, str(data)) for array in given])
        found = kilnrt.compare(model, fast, inputs, kwargs=kwargs, minimal=minimal)
    common.show(json, found.to_dict(), found.text(every_layer))
    raise typer.Exit(0 if found.matches else 1)
