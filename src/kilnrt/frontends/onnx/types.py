"""ONNX's element types and tensors, as PyTorch's."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx_ir
import torch
from onnx import TensorProto

from kilnrt.core import limits
from kilnrt.core.errors import CaptureError, summary
from kilnrt.frontends.imported.files import refuse_pointer
from kilnrt.frontends.imported.table import Unsupported

_NAMES = {
    "FLOAT": "float32", "DOUBLE": "float64", "FLOAT8E4M3FN": "float8_e4m3fn", "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2", "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
    **{n.upper(): n for n in ("bool", "float16", "bfloat16", "complex64", "complex128")},
    **{f"{sign}int{bits}".upper(): f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
DTYPES: dict[int, torch.dtype] = {getattr(TensorProto, own): getattr(torch, name) for own, name in _NAMES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}
NARROW: dict[int, tuple[torch.dtype, int, int]] = {
    TensorProto.INT4: (torch.int8, -8, 7),
    TensorProto.UINT4: (torch.uint8, 0, 15),
    TensorProto.INT2: (torch.int8, -2, 1),
    TensorProto.UINT2: (torch.uint8, 0, 3),
}
"""Integers of less than a byte are held in whole bytes. That serves for quantising, where their limits are known."""

_maps: WeakValueDictionary[Any, np.ndarray] = WeakValueDictionary()


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def torch_type(code: int) -> torch.dtype:
    if code not in DTYPES:
        raise Unsupported(f"the type {type_name(code)}")
    return DTYPES[code]


def to_tensor(proto: TensorProto, model_path: Path | None) -> torch.Tensor:
    """External data is mapped, not read, so that a large model takes no memory until it is used."""
    dtype = NARROW[proto.data_type][0] if proto.data_type in NARROW else torch_type(proto.data_type)
    limits.RANK.require(len(proto.dims), f"The tensor {proto.name!r:.120}", CaptureError)
    shape = list(proto.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        if proto.data_location == TensorProto.EXTERNAL:
            data = _external(proto, model_path)
            if proto.data_type not in NARROW:
                return torch.from_numpy(data).view(dtype).reshape(shape)
            proto = TensorProto(dims=shape, data_type=proto.data_type, raw_data=data.tobytes())
        array = onnx_ir.serde.TensorProtoTensor(proto).numpy()
        array = array.astype(np.int8) if proto.data_type in NARROW else array.copy()
        return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(shape)
    except (ValueError, TypeError, RuntimeError, OverflowError, AssertionError, OSError) as error:
        raise CaptureError(f"The tensor {proto.name!r:.120} is damaged ({summary(error)}).") from None


def from_sparse(proto: onnx.SparseTensorProto, model_path: Path | None) -> torch.Tensor:
    limits.RANK.require(len(proto.dims), what := f"The tensor {proto.values.name!r:.120}", CaptureError)
    limits.SPARSE_ELEMENTS.require(math.prod(proto.dims), what, CaptureError)
    values, indices = to_tensor(proto.values, model_path), to_tensor(proto.indices, model_path)
    dense = values.new_zeros(list(proto.dims))
    if indices.ndim == 1:
        return dense.reshape(-1).index_put((indices,), values).reshape(dense.shape)
    return dense.index_put(indices.unbind(1), values)


def _external(proto: TensorProto, model_path: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location, what = entries.get("location", ""), f"the data of the tensor {proto.name!r:.120}"
    if model_path is None:
        raise CaptureError(f"{location!r:.200} holds {what}. Give the model's path instead, or load its external data.")
    path = model_path.parent / location
    # A hub's cache links a model and its data to files that lie side by side in another folder.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    stays = not os.path.isabs(location) and Path(os.path.normpath(location)).parts[:1] != ("..",)
    if "\0" in location or not stays or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise CaptureError(
            f"{model_path} keeps {what} in {location!r:.200}, which is outside of the model's folder. "
            "kilnrt reads no such file: save the model again with its data beside it."
        )
    refuse_pointer(path, what)
    size = (math.prod(proto.dims) * onnx_ir.DataType(proto.data_type).bitwidth + 7) // 8
    offset, length, held = int(entries.get("offset") or 0), int(entries.get("length") or size), path.stat().st_size
    if length != size or offset < 0:
        raise ValueError(f"it needs {size} bytes, but is said to have {length} at {offset}")
    if offset + size > held:
        raise CaptureError(
            f"{path} is truncated or another model's: it has {held} bytes, but {what} ends at {offset + size}."
        )
    if offset % 16 or size < 1 << 20:  # Kernels need aligned data, and a process may have only so many maps.
        return np.fromfile(path, np.uint8, size, offset=offset)
    return _mapped(path)[offset : offset + size]


def _mapped(path: Path) -> np.ndarray:
    """One map for all of a file's tensors. Unlike NumPy's, torch's keeps no file open, of which a process has few."""
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    if (data := _maps.get(key)) is None:
        data = _maps[key] = torch.from_file(str(path), False, status.st_size, dtype=torch.uint8, device="cpu").numpy()
    return data
