"""`kilnrt refit`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import kilnrt
from kilnrt.cli import array_files, common
from kilnrt.core.errors import InputError
from kilnrt.reports.text import printable

_WEIGHTS = "A safetensors file, a folder of them, or a model of the same structure, such as an ONNX or Paddle file."


def refit(
    model: Annotated[Path, Argument(help="The .kiln file.", show_default=False)],
    weights: Annotated[str, Argument(help=_WEIGHTS, show_default=False)],
    output: Annotated[Path | None, Option("--output", "-o", help="Where to save. The default is MODEL itself.")] = None,
    data: Annotated[
        list[Path] | None, Option("--data", help="Batches to calibrate a quantised model on, as for `kilnrt build`.")
    ] = None,
    tolerance: Annotated[float | None, Option(help="The error that a quantised model's outputs may have.")] = None,
    device: common.DeviceName = None,
    as_json: common.Json = False,
) -> None:
    """Give a compiled model new weights, verify it and save it."""
    if output and output.suffix.lower() != ".kiln":
        raise InputError(f"--output is a file that ends in .kiln, not {output}.")
    common.require_outputs([output or model], [weights, *array_files.batch_files(data)])
    with common.results_only_on_stdout():
        fast = kilnrt.load(model, device=device)
        if output is None:
            _require_same_device(output := model, fast)
        report = fast.refit(weights, data=array_files.batches(data), tolerance=tolerance)
        fast.save(output)
    common.show(as_json, report.to_dict() | {"output": str(output)}, f"{report}\nWrote {printable(output)}")


def _require_same_device(path: Path, fast: kilnrt.CompiledModel) -> None:
    """The file's tuned program would give way to one for this machine."""
    from kilnrt.artifact import container

    with container.opened(path) as (manifest, _):
        built_on = manifest.device
    if not built_on.same_kind(here := fast.device.record()):
        raise InputError(f"{path} was built on {built_on}, and this is {here}. Refit it there, or give --output.")
