"""The settings of a compilation."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from kilnrt.core import counterparts
from kilnrt.core.calibration import CALIBRATED
from kilnrt.core.errors import KilnError
from kilnrt.core.spellings import byte_count, type_name, user_path

BACKENDS = ("fused", "tensorrt", "parser", "eager", "inductor")
DEFAULT_GRAPH_LIMIT = 32
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_PRECISION_SPELLINGS = {v: k for k, v in PRECISIONS.items()} | {"float8_e4m3fn": "fp8", "best": "auto"}
_BACKEND_SPELLINGS = {"trt": "tensorrt", "torch": "eager", "pytorch": "eager"}


@dataclass(frozen=True)
class TensorRTOptions:
    """Builder settings. `None` leaves TensorRT's own default."""

    workspace: int | None = None
    optimization_level: int | None = None
    fp32_accumulation: bool = False
    timing_cache: str | None = None
    dump_dir: str | None = None
    library: str | None = None

    def __post_init__(self) -> None:
        for name in ("timing_cache", "dump_dir"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(user_path(path)))
        if isinstance(self.workspace, str):
            object.__setattr__(self, "workspace", byte_count(self.workspace, "workspace"))
        if self.workspace is not None and (type(self.workspace) is not int or not 0 <= self.workspace < 2**63):
            raise KilnError(f"workspace is a number of bytes, not {self.workspace!r}.")
        if self.optimization_level not in (None, *range(6)):
            raise KilnError(f"optimization_level runs from 0 to 5, not {self.optimization_level!r}.")
        if self.library not in (None, "tensorrt", "tensorrt_rtx"):
            raise KilnError(f'library is "tensorrt" or "tensorrt_rtx", not {self.library!r}.')


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    backends: tuple[str, ...] = BACKENDS
    time_budget: float | None = None
    torch_executed_ops: tuple[str, ...] = ()
    fp32_ops: tuple[str, ...] = ()
    disabled_passes: tuple[str, ...] = ()
    min_block_size: int = 3
    require_full_compilation: bool = False
    repair: bool = True
    refittable: bool = False
    cuda_graphs: int = DEFAULT_GRAPH_LIMIT
    cache: bool | str = True
    tensorrt: TensorRTOptions = TensorRTOptions()
    calibration: Any = None
    metric: Any = None
    tolerance: float | None = None

    @classmethod
    def parse(cls, **given: Any) -> Options:
        """Check keywords as users spell them, and bring each to one form."""
        counterparts.refuse_unknown(given, [field.name for field in fields(cls)], counterparts.COMPILE)
        given = {name: value for name, value in given.items() if value is not None}
        if "precision" in given:
            given["precision"] = _precision(given["precision"])
        for name in given.keys() & {"backends", "torch_executed_ops", "fp32_ops", "disabled_passes"}:
            given[name] = _names(given[name])
        if "backends" in given:
            given["backends"] = _backends(given["backends"])
        if not isinstance(given.get("cache", True), bool):
            if not isinstance(given["cache"], str | os.PathLike):
                raise KilnError(f"cache takes True, False or a folder, not {given['cache']!r}.")
            given["cache"] = str(user_path(given["cache"]))
        if given.get("cuda_graphs") is True:
            del given["cuda_graphs"]
        for name in given.keys() & {"time_budget", "tolerance", "min_block_size", "cuda_graphs"}:
            if not isinstance(given[name], Real) or not 0 <= float(given[name]) < math.inf:
                raise KilnError(f"{name} must be a finite number from 0 up, not {given[name]!r}.")
            given[name] = float(given[name]) if name in ("time_budget", "tolerance") else int(given[name])
        for name in given.keys() & {field.name for field in fields(cls) if field.type == "bool"}:
            if not isinstance(given[name], int):
                raise KilnError(f"{name} is True or False, not {given[name]!r}.")
            given[name] = bool(given[name])
        if not isinstance(given.get("tensorrt", cls.tensorrt), TensorRTOptions):
            raise KilnError(f"tensorrt= takes a kilnrt.TensorRTOptions, not {given['tensorrt']!r}.")
        return cls(**given)


def _precision(value: Any) -> str:
    name = _PRECISION_SPELLINGS.get(type_name(value), type_name(value))
    if name not in (known := (*PRECISIONS, *CALIBRATED)):
        raise KilnError(f"precision {value!r} is not supported. Use one of {', '.join(known)}.")
    return name


def _names(values: Any) -> tuple[str, ...]:
    several = isinstance(values, Iterable) and not isinstance(values, str) and not callable(values)
    return tuple(map(_name, values if several else [values]))


def _name(value: Any) -> str:
    """`torch.relu` stands for its name. An op of `torch.ops` prints as its own."""
    return value.__name__ if inspect.isroutine(value) else str(value).strip()


def _backends(names: tuple[str, ...]) -> tuple[str, ...]:
    wanted = {_BACKEND_SPELLINGS.get(name, name) for name in " ".join(names).lower().replace(",", " ").split()}
    if not wanted or wanted - set(BACKENDS):
        raise KilnError(f"backends takes one or more of {', '.join(BACKENDS)}, not {list(names)}.")
    return tuple(name for name in BACKENDS if name in wanted)
