"""Refuses a PyTorch model or its inputs where they are past a limit, before any time goes into tracing."""

from torch import nn

from kilnrt import torch_private
from kilnrt.core import limits
from kilnrt.core.errors import CaptureError, InputError
from kilnrt.core.signature import Signature


def require_bounded_module(model: nn.Module) -> None:
    """Level by level, since torch's own walk is recursive."""
    level, seen, parts = [model], {id(model)}, 0
    for _ in range(limits.MODULE_DEPTH.most + 1):
        parts += sum(map(torch_private.member_count, level))
        limits.MODULE_PARTS.require(parts, "The model", CaptureError)
        below = {id(child): child for module in level for child in module.children() if id(child) not in seen}
        seen.update(below)
        level = list(below.values())
    if level:
        raise limits.MODULE_DEPTH.error("The model", CaptureError)


def require_bounded_inputs(signature: Signature) -> None:
    limits.STRUCTURE_ITEMS.require(len(signature.inputs), "The call", InputError)
    limits.DIMS.require(len(signature.dims), "The call", InputError)
    for spec in signature.inputs:
        limits.RANK.require(len(spec.shape), f"The input {spec.name!r}", InputError)
        largest = max(signature.shape_at(spec, signature.corner("max")), default=0)
        limits.SIZE.require(largest, f"The input {spec.name!r}", InputError)
