"""Notices that weights changed. torch's version counters do not: they miss writes through `.data` and NumPy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch

from kilnrt.torch_private import flattened

_ROW_BYTES = 32 << 10
_GROUP_BYTES = 256 << 20  # Each group is copied while it is summed.


class Fingerprint:
    """Of tensors at the addresses of `examples`. Those on a GPU are read there, by one kernel."""

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        has_kernel = any(tensor.is_cuda for tensor in examples) and find_spec("triton") is not None
        self._others = [index for index, tensor in enumerate(examples) if not (has_kernel and tensor.is_cuda)]
        self._table = _Table([examples[index] for index in self._others])
        self._kernels = []
        if has_kernel:
            from kilnrt.dynamo.checksum import Checksums  # Only the CUDA builds of torch bring Triton.

            devices = dict.fromkeys(tensor.device for tensor in examples if tensor.is_cuda)
            self._kernels = [Checksums([t for t in examples if t.device == device]) for device in devices]

    def start(self, weights: Sequence[torch.Tensor]) -> Callable[[], list[bytes]]:
        """Call the result to wait for the fingerprint."""
        pending = [kernel.start() for kernel in self._kernels]
        return lambda: [*self._table([weights[index] for index in self._others]), *(wait() for wait in pending)]


class _Table:
    """Lays the weights' bytes out as a table of 64-bit integers, and sums each row and each column.

    It serves any tensors with the shapes, types and devices of `examples`.
    """

    def __init__(self, examples: Sequence[torch.Tensor]) -> None:
        groups, before = defaultdict(list), 0
        for index, tensor in enumerate(examples):
            groups[tensor.dtype, tensor.device, before // _GROUP_BYTES].append(index)
            before += tensor.nbytes
        self._groups = []
        for (dtype, device, _), indices in groups.items():
            missing = _ROW_BYTES - sum(examples[index].nbytes for index in indices) % _ROW_BYTES
            self._groups.append((indices, torch.zeros(missing, dtype=torch.uint8, device=device).view(dtype)))

    def __call__(self, weights: Sequence[torch.Tensor]) -> list[bytes]:
        sums = []
        for indices, padding in self._groups:
            table = flattened([*(weights[index] for index in indices), padding]).view(torch.int64)
            table = table.view(-1, _ROW_BYTES // 8)
            sums.append(torch.cat((table.sum(0), table.sum(1))))
        return [item.cpu().numpy().tobytes() for item in sums]
