"""A model repository for Triton Inference Server, whose Python back end runs the `.kiln` file."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kilnrt.core.errors import FileError, KilnError
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import user_path
from kilnrt.serving.predictor import Predictor, sample_results

_FILE = "model.kiln"
# The Python back end gives NumPy arrays, which have no BF16.
_TYPES = {"float16": "FP16", "bfloat16": "FP32", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MODEL_PY = """from pathlib import Path

import triton_python_backend_utils

from kilnrt.serving.triton import Backend


class TritonPythonModel:
    def initialize(self, args):
        self.backend = Backend(triton_python_backend_utils, Path(__file__).parent, args)

    def execute(self, requests):
        return self.backend.execute(requests)
"""


def export_triton(path: str | os.PathLike[str], repository: str | os.PathLike[str], name: str | None = None) -> Path:
    """Add a `.kiln` file to a repository as the next version of the model `name`, and return that version's folder.

    `name` defaults to the file's. An existing `config.pbtxt` keeps its edits.
    """
    source = user_path(path)
    name = source.stem if name is None else name
    if not name or name.startswith(".") or "/" in name or not name.isprintable():
        raise KilnError(f"{name!r} cannot name a model's folder. Give another with name=.")
    interface = "".join(f"{line}\n" for line in _interface(Predictor(source)))
    mark = f"# kilnrt interface {hashlib.sha256(interface.encode()).hexdigest()[:16]}"
    folder = user_path(repository) / name
    config = folder / "config.pbtxt"
    try:
        if not config.exists():
            with atomic_write(config) as file:
                file.write(f"{mark}\n{interface}".encode())
        elif mark.encode() not in config.read_bytes():
            raise FileError(
                f"{config} describes other inputs or results, and all versions of a model share it. "
                "Give another name=, or remove that folder."
            )
        # The server may be watching the folder, so the version appears whole.
        with tempfile.TemporaryDirectory(prefix=".kilnrt-", dir=folder) as staging:
            with source.open("rb") as original, atomic_write(Path(staging, "version", _FILE)) as file:
                shutil.copyfileobj(original, file)
            with atomic_write(Path(staging, "version", "model.py")) as file:
                file.write(_MODEL_PY.encode())
            latest = max((int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal()), default=0)
            return Path(staging, "version").rename(folder / str(latest + 1))
    except OSError as error:
        raise FileError(f"Cannot write {folder}: {error.strerror}.") from error


def _interface(predictor: Predictor) -> Iterator[str]:
    """The lines of the configuration. A result's sizes may depend on data, so all of them are left open."""
    signature, batched = predictor.model.signature, int(predictor.rows is not None)
    results = sample_results(predictor.model)
    yield 'backend: "python"'
    yield f"max_batch_size: {predictor.rows[1] if predictor.rows else 0}"
    for kind, name, dtype, shape in itertools.chain(
        (("input", spec.name, spec.dtype, spec.shape) for spec in signature.inputs),
        (("output", n, r.dtype.name, (-1,) * r.ndim) for n, r in zip(signature.result_names, results, strict=True)),
    ):
        if dtype not in _TYPES:
            raise KilnError(f"The {kind} {name!r} is {dtype}, which Triton has no type for.")
        dims = [size if isinstance(size, int) and size else -1 for size in shape[batched:]] or [1]
        quoted = json.dumps(name, ensure_ascii=False)
        yield f"{kind} {{ name: {quoted} data_type: TYPE_{_TYPES[dtype]} dims: {dims} }}"
    yield "instance_group { count: 1 kind: KIND_AUTO }"
    if batched:
        yield "dynamic_batching { }"


class Backend:
    """What `model.py` runs. `utils` is the module that the server provides.

    Triton needs an axis beside the batch's, so a tensor without one travels with an axis of size 1.
    """

    def __init__(self, utils: Any, folder: Path, args: Mapping[str, str]) -> None:
        devices = {"CPU": "cpu", "GPU": f"cuda:{args['model_instance_device_id']}"}
        self._utils, self._predictor = utils, Predictor(folder / _FILE, device=devices.get(args["model_instance_kind"]))
        self._batch_axes = int(json.loads(args["model_config"])["max_batch_size"] > 0)

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return list(map(self._response, self._predictor.answer(list(map(self._columns, requests)))))

    def _columns(self, request: Any) -> dict[str, np.ndarray]:
        columns = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        for spec in self._predictor.model.signature.inputs:
            if spec.name in columns and len(spec.shape) == self._batch_axes:
                columns[spec.name] = columns[spec.name][..., 0]
        return columns

    def _response(self, answer: Any) -> Any:
        utils = self._utils
        if isinstance(answer, KilnError):
            return utils.InferenceResponse(output_tensors=[], error=utils.TritonError(str(answer)))
        arrays = {name: array[..., None] if array.ndim == self._batch_axes else array for name, array in answer.items()}
        return utils.InferenceResponse(output_tensors=[utils.Tensor(*item) for item in arrays.items()])
