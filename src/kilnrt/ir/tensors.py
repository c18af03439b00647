"""Other libraries' arrays as torch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kilnrt.core.errors import InputError
from kilnrt.core.signature import Signature


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def to_tensor(array: Any, name: str) -> torch.Tensor:
    """The tensor shares the array's memory wherever torch can, so a model's writes reach the caller."""
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_nested:
            raise InputError(f"The input {name!r} is sparse or nested. Pass a dense tensor.")
        return array.detach()
    if not is_array(array):
        raise InputError(f"The input {name!r} must be a tensor or an array, not {type(array).__name__}.")
    if isinstance(array, np.ndarray):
        shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
        array = array if shareable else array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_dlpack(array.detach() if hasattr(array, "detach") else array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"The input {name!r} cannot be read as a tensor: {error}") from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()  # NumPy has no BF16.


def to_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.reshape(-1).to("cpu", copy=tensor.numel() <= 1, memory_format=torch.contiguous_format)
    return flat.contiguous().view(torch.uint8).numpy().data


def placed(tensors: Sequence[torch.Tensor], signature: Signature, device: torch.device) -> list[torch.Tensor]:
    """A program's inputs and state, each where the program expects it."""
    specs = signature.inputs + signature.state
    return [tensor.to("cpu" if spec.on_host else device) for tensor, spec in zip(tensors, specs, strict=True)]
