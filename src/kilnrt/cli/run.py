"""`kilnrt run`."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kilnrt.cli import common
from kilnrt.core.errors import FileError, InputError, summary
from kilnrt.core.files import atomic_write
from kilnrt.reports.table import table

_SHOWN_VALUES = 4


def run(
    model: common.Runnable,
    data: Annotated[
        Path | None, Option("--input", "-i", help="An .npz with an array for each input, or one .npy.")
    ] = None,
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

    arrays = _read(data) if data else None
    fast = common.open_model(model, shapes, precision, device)
    names = [spec.name for spec in fast.signature.inputs]
    inputs = common.synthetic_inputs(fast, shapes) if arrays is None else _by_name(arrays, names)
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


def _read(path: Path) -> dict[str, Any]:
    import numpy as np

    try:
        loaded = np.load(path, allow_pickle=False)
        return {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise FileError(f"Cannot read {path} as .npy or .npz: {summary(error)}") from error


def _by_name(arrays: dict[str, Any], names: list[str]) -> list[Any]:
    """`numpy.savez` calls arrays that were given no name arr_0, arr_1 and so on."""
    for keys in (names, [f"arr_{index}" for index in range(len(names))]):
        if arrays.keys() == set(keys):
            return [arrays[key] for key in keys]
    raise InputError(f"The file holds {', '.join(arrays)}, but the model takes {', '.join(names)}.")
