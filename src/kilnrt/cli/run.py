"""`kilnrt run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kilnrt.cli import common
from kilnrt.core.files import atomic_write
from kilnrt.reports.table import table

_SHOWN_VALUES = 4


def run(
    model: common.Runnable = None,
    onnx: common.Onnx = None,
    data: common.InputFile = None,
    output: Annotated[Path | None, Option("--output", "-o", help="An .npz for the results.")] = None,
    shapes: common.Shapes = None,
    precision: common.Precision = None,
    device: common.DeviceName = None,
    json: common.Json = False,
) -> None:
    """Run a model once, on your arrays or on synthetic ones."""
    import numpy as np
    import torch

    from kilnrt.ir.nodes import dtype_name
    from kilnrt.ir.tensors import to_numpy

    arrays = common.read_arrays(data) if data else None
    fast = common.open_model(common.the_model(model, onnx), shapes, precision, device, arrays)
    inputs = common.synthetic_inputs(fast, shapes) if arrays is None else common.in_order(arrays, fast)
    results = dict(zip(fast.signature.result_names, map(torch.as_tensor, fast.call_flat(inputs)), strict=True))
    if output:
        with atomic_write(output) as file:
            np.savez(file, **{name: to_numpy(result) for name, result in results.items()})  # type: ignore[arg-type]
    rows = [(name, dtype_name(t.dtype), list(t.shape), _first_values(t)) for name, t in results.items()]
    columns = ("name", "dtype", "shape", "first_values")
    common.show(json, {"results": [dict(zip(columns, row, strict=True)) for row in rows]}, table(columns, rows))


def _first_values(tensor: Any) -> str:
    values = tensor.flatten()[:_SHOWN_VALUES].tolist()
    return " ".join(f"{value:.5g}" if isinstance(value, float) else str(value) for value in values)
