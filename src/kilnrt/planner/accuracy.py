"""The answers that a program is held to, and what its graph says of how closely it can meet them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from kilnrt.core.dtypes import largest
from kilnrt.core.tolerances import LIMITS, QUANTIZED, distance
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import descendants, dtype_name, tensors
from kilnrt.ir.quantization import QUANTIZE

_STORED_ELEMENTS = 8192


@dataclass(frozen=True)
class Expected:
    """Every `stride`-th element of a result. A Python number counts as a scalar tensor."""

    shape: tuple[int, ...]
    values: torch.Tensor
    stride: int = 1

    @classmethod
    def of(cls, result: Any) -> Expected:
        tensor = torch.as_tensor(result).detach()
        return cls(tuple(tensor.shape), tensor.flatten())

    def thinned(self) -> Expected:
        """Small enough to store. An odd stride meets every column of a width that is a power of two."""
        step = len(self.values) // _STORED_ELEMENTS | 1
        return Expected(self.shape, self.values[::step].to("cpu", copy=True).contiguous(), self.stride * step)

    @property
    def is_informative(self) -> bool:
        return not len(self.values) or not bool(self.values.to(_wide(self.values.dtype)).isnan().all())

    def mismatch(self, result: Any) -> str | None:
        found = torch.as_tensor(result)
        if (tuple(found.shape), found.dtype) == (self.shape, self.values.dtype):
            return None
        return f"is {dtype_name(found.dtype)}{list(found.shape)}, not {dtype_name(self.values.dtype)}{list(self.shape)}"

    def error(self, result: Any) -> float:
        """The relative L2 distance; for integers, the share that differ. The reference's NaNs are left out."""
        found = torch.as_tensor(result).flatten()[:: self.stride]
        wanted = self.values.to(found.device)
        if found.shape != wanted.shape:
            return math.inf
        if limit := largest(dtype_name(wanted.dtype)):
            found, wanted = (x.to(_wide(wanted.dtype)) for x in (found, wanted))
        return distance(torch, found, wanted, limit)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """At least FP32. torch promotes no 8-bit float."""
    return torch.float32 if dtype.itemsize == 1 else torch.promote_types(dtype, torch.float32)


def coarsest_precision(graph: Graph, source_dtype: str, on_gpu: bool) -> str:
    """The precision that bounds how closely a program and the source can agree."""
    used = {source_dtype} | {dtype_name(t.dtype) for node in graph.fx.nodes for t in tensors(node)}
    if graph.calls(QUANTIZE):
        return QUANTIZED
    if "float32" in used and on_gpu and graph.allows_tf32():
        used.add("tf32")
    return next((name for name in reversed(LIMITS) if name in used), "float32")


def exact_results(graph: Graph) -> list[bool]:
    """Which results owe nothing to floating point. An argmax of floats may flip where two nearly tie."""
    inexact = descendants(graph.fx.nodes, lambda n: any(t.is_floating_point() or t.is_complex() for t in tensors(n)))
    return [output not in inexact for output in graph.outputs]
