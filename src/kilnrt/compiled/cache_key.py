"""What a built program depends on, as named parts. The digest of them all names its entry in the cache."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path, PurePath
from typing import Any

import msgspec
import torch
from torch import fx

from kilnrt.backends.tensorrt.registry import CONVERTERS
from kilnrt.compiled.describing import described, tensor_digest
from kilnrt.core import cuda
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError
from kilnrt.core.inputs import Dim
from kilnrt.core.options import Options
from kilnrt.core.spool import release
from kilnrt.core.store import digest, digest_file
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, is_weight, tensors
from kilnrt.ir.serialize import encode, encode_graph
from kilnrt.runtime.tensorrt_library import find_library

_PACKAGE = Path(__file__).parents[1]
# Taken now, since the files may be upgraded under a process that still runs the old code.
_OWN_CODE = digest([(str(path.relative_to(_PACKAGE)), digest_file(path)) for path in sorted(_PACKAGE.rglob("*.py"))])
_HASHING_THREADS = 4


def key_parts(
    graph: Graph, dims: Sequence[Dim], device: Device, options: Options, parsed: Model | None, uses_tensorrt: bool
) -> dict[str, str]:
    """`parsed` is the ONNX model, if TensorRT's parser may be given its file.

    Imported ops, registered ones included, and quantisation scales need no part: they are in the graph and its weights.
    """
    parts = {
        "graph": [_without_folders([encode_graph(graph), _pending_recipes(graph)]), _marks(graph.fx)],
        "shapes": [msgspec.to_builtins((graph.signature, dims)), _types(graph)],
        "weights": _digests(graph.weights.values, graph.weights.memory),
        "file": parsed and _file(parsed),
        "options": repr(replace(options, cache=True, calibration=None, metric=None, tolerance=None)),
        "settings": _settings(),
        "converters": _users_converters(),
        "kilnrt": _OWN_CODE,
        "libraries": [_libraries(device), _tensorrt(options) if uses_tensorrt else None],
        "device": _hardware(device),
    }
    return {name: digest(part) for name, part in parts.items()}


def _without_folders(data: Any) -> Any:
    """A checkout or an environment that has moved keeps its entries, and so does a notebook that is run again."""
    if isinstance(data, list):
        return list(map(_without_folders, data))
    if not isinstance(data, dict):
        return data
    origins = [(*origin[:3], PurePath(origin[3]).name, *origin[4:]) for origin in data.get("origins", ())]
    return {name: origins if name == "origins" else _without_folders(item) for name, item in data.items()}


def _pending_recipes(graph: Graph) -> list[Any]:
    """Those of the weights that have no value yet, such as ones that scales are folded into."""
    weights = graph.weights
    names = [str(node.target) for node in graph.fx.nodes if is_weight(node) and node.target not in weights.values]
    recipes = ancestors(weights.nodes[name] for name in names)
    return [encode(recipes, graph.device), [node.name for node in recipes]]


def _marks(graph: fx.Graph) -> list[Any]:
    """What earlier stages noted on nodes, which a file does not hold."""
    return [sorted((k, repr(v)) for k, v in n.meta.items() if k not in ("val", "origins", "body")) for n in graph.nodes]


def _types(graph: Graph) -> list[Any]:
    return [[(str(t.dtype), t.device.type, *map(graph.expr, t.shape)) for t in tensors(n)] for n in graph.calls()]


def _digests(named: Mapping[str, torch.Tensor], spool: Any = None) -> dict[str, str]:
    def one(tensor: torch.Tensor) -> str:
        found = tensor_digest(tensor)
        release(spool)
        return found

    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        return dict(zip(named, pool.map(one, named.values()), strict=True))


def _file(model: Model) -> list[Any]:
    """With every tensor that was read for it, since any may lie in another file."""
    held = (item for node in model.main.walk() for item in node.attributes.values())
    in_nodes = list(map(tensor_digest, _tensors_in(list(held))))
    return [model.path and digest_file(model.path), _digests(model.constants | model.weights), in_nodes]


def _tensors_in(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    for inner in item if isinstance(item, list) else ():
        yield from _tensors_in(inner)


def _settings() -> list[Any]:
    """Those of torch that decide how a plan rounds, or which of PyTorch's kernels it was timed against."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    return [
        [part.fp32_precision for part in (matmul, cudnn.conv, cudnn.rnn)],
        [matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction],
        [matmul.allow_fp16_accumulation, cudnn.enabled, cudnn.benchmark, cudnn.deterministic],
        [torch.are_deterministic_algorithms_enabled(), str(torch.get_default_dtype())],
        os.environ.get("NVIDIA_TF32_OVERRIDE"),
    ]


def _users_converters() -> list[Any]:
    """Of any op, since a decomposition may bring one in that the graph does not show."""
    own = "kilnrt.backends.tensorrt.converters"
    found = {
        str(op): [described(vars(c)) for c in converters if not str(c.convert.__module__).startswith(own)]
        for op, converters in CONVERTERS.items()
    }
    return sorted((op, converters) for op, converters in found.items() if converters)


def _libraries(device: Device) -> list[Any]:
    if device.type == "cpu":
        return [torch.__version__]
    triton = [package.version for package in distributions(name="triton")]
    return [torch.__version__, torch.version.cuda, triton, cuda.driver_version()]


def _tensorrt(options: Options) -> str | None:
    try:
        return str(find_library(options.tensorrt.library))
    except BuildError:
        return None


def _hardware(device: Device) -> list[Any]:
    """Equal GPUs share entries, whatever their ids. A MIG slice has its GPU's name, but fewer multiprocessors."""
    record = device.record()
    size = None if device.type == "cpu" else torch.cuda.get_device_properties(device.gpu_id).multi_processor_count
    return [record.type, record.name, record.compute_capability, size, device.dla_core, device.allow_gpu_fallback]
