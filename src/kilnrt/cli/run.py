"""`kilnrt run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kilnrt.cli import array_files, common, running
from kilnrt.core.errors import InputError, blaming_inputs

_SHOWN_VALUES = 4


def run(
    model: common.Runnable = None,
    onnx: common.Onnx = None,
    engine: common.LoadEngine = None,
    data: common.InputFile = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .npz for the results, or an .npy for one.")
    ] = None,
    shapes: common.Shapes = None,
    precision: common.Precision = None,
    device: common.DeviceName = None,
    json: common.Json = False,
) -> None:
    """Run a model once, on your arrays or on synthetic ones."""
    import numpy as np

    from kilnrt.reports.table import table
    from kilnrt.runtime.host import on_host

    model = common.the_model(model, onnx, engine)
    common.require_outputs([output], [model, data])
    if output and output.suffix.lower() not in (".npz", ".npy"):
        raise InputError(f"--output is a file that ends in .npz or .npy, not {output}.")
    arrays = array_files.read_arrays(data) if data else None
    fast = running.open_model(model, shapes, precision, device, arrays)
    inputs = running.synthetic_inputs(fast, shapes) if arrays is None else array_files.in_order(arrays, fast)
    with common.results_only_on_stdout(), blaming_inputs():
        values = [np.asarray(on_host(value, fast.executor.arrays)) for value in fast.call_flat(inputs)]
    results = dict(zip(fast.signature.result_names, values, strict=True))
    if output:  # An .npy cannot name the types that NumPy lacks.
        is_foreign = {name: array.dtype.type.__module__ != "numpy" for name, array in results.items()}
        array_files.write_arrays(output, {n: a.astype(np.float32) if is_foreign[n] else a for n, a in results.items()})
    rows = [(name, array.dtype.name, list(array.shape), _first_values(array)) for name, array in results.items()]
    columns = ("name", "dtype", "shape", "first_values")
    common.show(json, {"results": [dict(zip(columns, row, strict=True)) for row in rows]}, table(columns, rows))


def _first_values(array: Any) -> str:
    values = array.flat[:_SHOWN_VALUES].tolist()
    return " ".join(f"{value:.5g}" if isinstance(value, float) else str(value) for value in values)
