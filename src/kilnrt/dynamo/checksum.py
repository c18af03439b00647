"""Checksums of many tensors on a GPU, in one kernel that reads them where they lie."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

_LANES, _ROWS = 1024, 16
_WORD = 4


@triton.jit
def _sum_pieces(pieces, factors, sums, LANES: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    piece = tl.program_id(0)
    words = tl.load(pieces + 2 * piece).to(tl.pointer_type(tl.uint32))
    count = tl.load(pieces + 2 * piece + 1).to(tl.int32)
    lanes = tl.arange(0, LANES)
    columns = tl.zeros((LANES,), tl.int64)
    for row in tl.static_range(ROWS):
        place = row * LANES + lanes
        columns += tl.load(words + place, place < count, 0).to(tl.int64) * tl.load(factors + LANES + row)
    tl.store(sums + piece, tl.sum(columns * tl.load(factors + lanes)))


class Checksums:
    """Each piece of 64 KiB gets the sum of its words, each times an odd random factor for its place, in 64 bits.

    So a change of one word always shows. It holds the tensors' addresses, and must not outlive their memory.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._device, step = tensors[0].device, _LANES * _ROWS * _WORD
        spans = [_span(tensor) for tensor in tensors if tensor.numel()]
        pieces = [(at, -(-min(end - at, step) // _WORD)) for start, end in spans for at in range(start, end, step)]
        random = torch.Generator().manual_seed(0)
        factors = torch.randint(-(2**63), 2**63 - 1, (_LANES + _ROWS,), generator=random, device="cpu") | 1
        self._tables = torch.tensor(pieces or [(0, 0)], device=self._device), factors.to(self._device)
        # The kernel writes straight to the host.
        self._sums = torch.empty(len(self._tables[0]), dtype=torch.int64, device="cpu", pin_memory=tensors[0].is_cuda)

    def launch(self) -> None:
        _sum_pieces[(len(self._sums),)](*self._tables, self._sums, _LANES, _ROWS, num_warps=8)

    def read(self) -> bytes:
        return self._sums.numpy().tobytes()

    def start(self) -> Callable[[], bytes]:
        """The result waits for this kernel alone, not for what is queued after it."""
        with torch.cuda.device(self._device):
            self.launch()
            (finished := torch.cuda.Event()).record()

        def result() -> bytes:
            finished.synchronize()
            return self.read()

        return result


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """From the word that holds the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() // _WORD * _WORD, tensor.data_ptr() + (last + 1) * tensor.element_size()
