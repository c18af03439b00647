"""Notices that weights changed. torch's version counters do not: they miss writes through `.data` and NumPy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from kilnrt.torch_private import flattened

_ROW_BYTES = 32 << 10
_GROUP_BYTES = 256 << 20  # Each group is copied while it is summed.


class Fingerprint:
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
