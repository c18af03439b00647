"""The processes that torchrun started, and each one's share of the data. Without torchrun there is one."""

from __future__ import annotations

import atexit
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from kilnrt.core.errors import InputError
from kilnrt.ir.tensors import is_array, to_bytes, to_tensor
from kilnrt.quant.recording import samples_in

_LOADER_SETTINGS = (
    "num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
)  # fmt: skip


class Processes:
    def __init__(self, device: torch.device, sharded: bool | None) -> None:
        self._device, self._sharded = device, sharded
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
        joined = distributed.is_initialized()
        self.rank, self.count = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)

    def wrapped(self, model: nn.Module) -> nn.Module:
        return model if self.count == 1 else nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def sums(self, *numbers: float) -> list[float]:
        if self.count == 1:
            return list(numbers)
        distributed.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64, device=self._device))
        return sums.tolist()

    def firsts(self, item: Any) -> Any:
        """What rank 0 has for `item`."""
        box = [item]
        if self.count > 1:
            distributed.broadcast_object_list(box, 0, device=self._device)
        return box[0]

    def align_buffers(self, model: nn.Module) -> None:
        """DDP does so before each step, which leaves the last step's batch statistics apart."""
        for buffer in model.buffers() if self.count > 1 else ():
            distributed.broadcast(buffer, 0)

    def share(self, data: Iterable[Any], epoch: int) -> tuple[Iterable[Any], int | None]:
        """This process's batches, and the samples of all processes if the data tells."""
        if isinstance(data, DataLoader) and isinstance(sampler := data.sampler, DistributedSampler):
            sampler.set_epoch(epoch)
            # It evens the shares out by repeating samples at their ends.
            own = iter(range(sampler.rank, len(data.dataset), sampler.num_replicas))  # type: ignore[arg-type]
            cut = ([index for index, _ in zip(batch, own, strict=False)] for batch in data.batch_sampler or ())
            return self._loading(data, list(filter(None, cut)))
        if self.count == 1 or self._sharded:
            size, unknown = self.sums((own_size := size_of(data)) or 0, own_size is None)
            return data, None if unknown else int(size)
        if isinstance(data, DataLoader) and data.batch_sampler and not isinstance(data.dataset, IterableDataset):
            indices = list(data.batch_sampler)
            self._require_same([len(indices), *((batch, data.dataset[batch[0]]) for batch in indices[:1])])
            return self._loading(data, self.firsts(indices)[self.rank :: self.count])
        first = list(itertools.islice(rest := iter(data), 1))
        self._require_same([size_of(data), first])
        return itertools.islice(itertools.chain(first, rest), self.rank, None, self.count), size_of(data)

    def _loading(self, data: DataLoader[Any], batches: list[list[int]]) -> tuple[Iterable[Any], int]:
        loader = DataLoader(data.dataset, batch_sampler=batches, **{n: getattr(data, n) for n in _LOADER_SETTINGS})
        return loader, int(self.sums(sum(map(len, batches)))[0])

    def _require_same(self, sample: Any) -> None:
        """Dividing data that is divided already would leave most of it out."""
        if self._sharded is None and self.sums(self.firsts(digest := _digest(sample)) != digest)[0]:
            raise InputError(
                "The processes see different data. If each has its own share already, pass sharded=True. "
                "If they have the same samples, changed at random, pass sharded=False."
            )

    def in_step(self, batches: Iterable[Any]) -> Iterator[tuple[Any, int, int]]:
        """A batch, its samples, and those of all processes. One that has run out repeats a batch with 0 samples."""
        own, batch = iter(batches), None
        while True:
            fresh = next(own, None)
            batch, samples = (batch, 0) if fresh is None else (fresh, samples_in(fresh))
            total, invalid = self.sums(samples, fresh is not None and not samples)
            if invalid:
                raise InputError("A batch holds no samples. It must be a tensor, or a tuple or dict with tensors.")
            if not total:
                return
            yield batch, samples, int(total)


def size_of(data: Iterable[Any]) -> int | None:
    """The samples in all batches, where that is known without reading them."""
    if isinstance(data, list | tuple):
        return sum(map(samples_in, data))
    if not isinstance(data, DataLoader) or not data.batch_size or not isinstance(data.sampler, Sized):
        return None
    return len(data) * data.batch_size if data.drop_last else len(data.sampler)


def _digest(item: Any) -> Any:
    if is_array(item):
        return zlib.crc32(to_bytes(to_tensor(item, "batch")))
    if isinstance(item, Mapping | tuple | list):
        return list(map(_digest, item.values() if isinstance(item, Mapping) else item))
    return repr(item) if isinstance(item, int | float | str) else None
