"""The weights inside an engine: named when it is built, and replaced by TensorRT's refitter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from kilnrt.backends.tensorrt.network import DTYPES, Network
from kilnrt.runtime.engine import EngineStep


def name_weights(net: Network, refittable: bool) -> bool:
    """Makes each constant a slot or fixes it. Returns whether there is a slot.

    The code's own constants stay fixed, because TensorRT recognises attention and activations by them.
    """
    names: dict[Any, str | None] = {}
    for tensor in net.held:
        memory = tensor.data_ptr(), tensor.numel(), tensor.dtype  # All that TensorRT tells weights apart by.
        if memory not in names:
            name, wanted = f"inner_{len(names)}", refittable and tensor.numel() and net.packing.is_trained(tensor)
            is_named = wanted and net.raw.set_weights_name(_weights(net.trt, tensor), name)
            names[memory] = name if is_named and net.raw.mark_weights_refittable(name) else None
        if slot := names[memory]:
            net.packing.add_slot(slot, tensor)
        else:
            net.packing.fix(tensor)
    net.library.errors.clear()
    return any(names.values())


def refit_engine(step: EngineStep, tensors: Mapping[str, torch.Tensor]) -> None:
    """No call may be in flight. Takes all of the engine's slots, since TensorRT may have merged any of them."""
    library, trt = step.library, step.library.trt
    library.errors.clear()
    refitter, dense = trt.Refitter(step.engine, library.logger), {n: t.contiguous() for n, t in tensors.items()}
    for name in dense.keys() & refitter.get_all_weights():  # It lists none that the builder found no use for.
        if not refitter.set_named_weights(name, _weights(trt, dense[name]), trt.TensorLocation.DEVICE):
            raise library.failure("refused a weight")
    step.plan = None
    torch.cuda.current_stream().synchronize()
    if not refitter.refit_cuda_engine():
        raise library.failure("could not refit the engine")


def _weights(trt: Any, tensor: torch.Tensor) -> Any:
    return trt.Weights(getattr(trt.DataType, DTYPES[tensor.dtype]), tensor.data_ptr(), tensor.numel())
