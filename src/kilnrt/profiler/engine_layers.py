"""Finds the TensorRT layer behind each kernel of an engine, and the ops behind each layer.

A trace does not tell where one layer ends. But layers run in their listed order, and many kernels bear their
layer's name or tactic. Those are matched first, and the kernels between them by counting.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from kilnrt.profiler.parts import Outline, Part
from kilnrt.runtime.outline import Op, Place

if TYPE_CHECKING:
    from kilnrt.profiler.trace import Activity

Layer = dict[str, Any]

_NODE, _ONNX_NODE = re.compile(r"<(\w+)>"), re.compile(r"\[ONNX Layer: (.+?)\]")
_NUMBERING = re.compile(r"(_myl\d+_\d+|_0x[0-9a-f]+.*)$")
_WITH_PRODUCT = re.compile("Fc|mha|gem[mv]|Corr")
_SECOND_PASS = re.compile("split_k_kernel|splitKreduce")
_NO_KERNEL = ("noop", "constant", "shape_call", "signal", "wait", "memset", "memcpy", "jmp", "cjmp")


def engine_parts(layers: Sequence[Layer], launched: Sequence[Activity], outline: Outline) -> list[Part]:
    """A part for each of `launched`, which is in the order of the launches."""
    layers = [layer for layer in layers if layer.get("LayerType", "").lower() not in _NO_KERNEL]
    kernels = [activity for activity in launched if not activity.is_copy]
    own, unknown = layer_parts(layers, outline), outline.part([])
    numbers = _layer_numbers(layers, [kernel.name for kernel in kernels])
    parts = {kernel: unknown if n is None else own[n] for kernel, n in zip(kernels, numbers, strict=True)}
    following = parts[kernels[-1]] if kernels else unknown
    for activity in reversed(launched):  # A fill or a copy prepares for the next kernel.
        following = parts.setdefault(activity, following)
    return [parts[activity] for activity in launched]


def _layer_numbers(layers: Sequence[Layer], kernels: Sequence[str]) -> list[int | None]:
    """`None` where the layer is in doubt."""
    found: list[int | None] = [None] * len(kernels)
    anchors = [(-1, -1)]
    for kernel, layer in sorted(_named_alike(layers, kernels)):
        found[kernel] = layer
        if layer > anchors[-1][1]:
            anchors.append((kernel, layer))
    taken = set(found)
    for (start, first), (end, last) in itertools.pairwise([*anchors, (len(kernels), len(layers))]):
        left = [number for number in range(first + 1, last) if number not in taken]
        waiting = [number for number in range(start + 1, end) if found[number] is None]
        leading = waiting
        if len(left) != len(leading):
            left = [number for number in left if layers[number].get("Metadata") or layers[number].get("TacticName")]
        if len(left) != len(leading):
            leading = [number for number in waiting if not _SECOND_PASS.search(kernels[number])]
        if len(left) == len(leading) or len(left) == 1:
            starts, current = dict(zip(leading, left, strict=False)), first if first >= 0 else None
            for number in waiting:
                found[number] = current = starts.get(number, current)
    return found


def _named_alike(layers: Sequence[Layer], kernels: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pairs of a kernel and a layer. Those with one name pair off in order, and a loop repeats its only layer."""
    tactics = sorted({layer.get("TacticName", "") for layer in layers} - {""}, key=len, reverse=True)
    by_tactic = {name: next(filter(name.startswith, tactics), None) for name in set(kernels)}
    launches, owners, used = defaultdict(list), defaultdict(list), set(by_tactic.values())
    for number, name in enumerate(kernels):
        if not _SECOND_PASS.search(name.removeprefix(by_tactic[name] or name)):
            launches[by_tactic[name] or _NUMBERING.sub("", name)].append(number)
    for number, layer in enumerate(layers):
        tactic = layer.get("TacticName", "")
        owners[tactic if tactic in used else _NUMBERING.sub("", layer["Name"])].append(number)
    for key, numbers in launches.items():
        if len(owners[key]) in (1, len(numbers)):
            yield from zip(numbers, itertools.cycle(owners[key]))


def layer_parts(layers: Sequence[Layer], outline: Outline) -> list[Part]:
    """A layer that TensorRT added, to change a layout, helps the one that reads its result, or else its source."""
    pattern = _NODE if outline.ops else _ONNX_NODE
    nodes = [pattern.findall(layer.get("Metadata", "")) for layer in layers]
    if not outline.ops:  # TensorRT's own parser built the engine.
        ops = [Op(name, "", "compute", (), (), (Place(name),)) for names in nodes for name in names]
        outline = Outline(outline.backend, ops, {})
    parts = [outline.part(names, layer["Name"], _multiplies(layer)) for layer, names in zip(layers, nodes, strict=True)]
    listed = list(zip(layers, parts, strict=True))
    for order, offered, wanted in ((listed[::-1], "Inputs", "Outputs"), (listed, "Outputs", "Inputs")):
        holders: dict[str, Part] = {}
        for layer, part in order:
            helped = next((holders[t["Name"]] for t in layer.get(wanted, ()) if t["Name"] in holders), None)
            if helped and not part.ops:
                part.ops, part.only_helps = helped.ops, True
            holders |= {tensor["Name"]: part for tensor in layer.get(offered, ()) if part.ops}
    return parts


def _multiplies(layer: Layer) -> bool:
    return layer.get("LayerType") not in ("kgen", "Reformat") or bool(_WITH_PRODUCT.search(layer["Name"]))
