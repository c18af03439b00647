"""Finds the TensorRT layer behind each kernel of an engine, and the ops behind each layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from kilnrt.profiler.parts import Outline, Part
from kilnrt.runtime.outline import Op, Place

_NODE = re.compile(r"<(\w+)>")
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.+?)\]")
_IDLE = ("noop", "constant", "shape_call", "signal", "wait")


def engine_parts(layers: Sequence[dict[str, Any]], kernels: Sequence[str], outline: Outline) -> list[Part]:
    """A part for each of `kernels`, which are names in the order of their launch."""
    layers = [layer for layer in layers if layer.get("LayerType", "").lower() not in _IDLE]
    tactics = [layer.get("TacticName", "") for layer in layers]
    named = set(tactics) & set(kernels)
    left, right = ([name if name in named else "" for name in names] for names in (tactics, kernels))
    parts: list[Part] = []
    for _, first, last, start, end in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
        if last - first == end - start:
            parts += [_part([layer], outline) for layer in layers[first:last]]
        else:
            parts += [_part(layers[first:last], outline)] * (end - start)
    return parts


def _part(layers: Sequence[dict[str, Any]], outline: Outline) -> Part:
    title = " + ".join(layer["Name"] for layer in layers)
    if not outline.ops:  # TensorRT's own parser built the engine.
        nodes = [name for layer in layers for name in _ONNX_NODE.findall(layer.get("Metadata", ""))]
        outline = Outline(outline.backend, [Op(name, "", "compute", (), (), (Place(name),)) for name in nodes], {})
        return outline.part(nodes, title)
    names = (name for layer in layers for name in _NODE.findall(layer.get("Metadata", "")))
    multiplies = any(layer.get("LayerType") not in ("kgen", "Reformat") for layer in layers)
    return outline.part(names, title, multiplies)
