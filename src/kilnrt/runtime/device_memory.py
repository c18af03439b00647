"""GPU memory straight from the driver, in each GPU's primary context, which every CUDA library shares."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from kilnrt.core import cuda
from kilnrt.core.cuda import checked

DEFAULT_STREAM = 0

_LEAST_BYTES = 512


@cache
def primary_context(gpu_id: int) -> int:
    return int(checked(driver.cuDevicePrimaryCtxRetain(gpu_id)))


@contextmanager
def made_current(gpu_id: int) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(primary_context(gpu_id)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def order(first: int, second: int) -> None:
    """What the stream `second` gets from now on waits for all that `first` has."""
    event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        checked(driver.cuEventRecord(event, first))
        checked(driver.cuStreamWaitEvent(second, event, 0))
    finally:
        driver.cuEventDestroy(event)  # The driver keeps it until it has fired.


class Block:
    """`give_back` is called with `arguments` when the last reference goes, on whichever thread that is."""

    def __init__(self, address: int, give_back: Callable[..., Any], *arguments: Any) -> None:
        self.address = address
        weakref.finalize(self, give_back, *arguments).atexit = False


def lasting(count: int, gpu_id: int) -> Block:
    """For any stream. It is slow to get, and freeing it waits for the GPU."""
    with made_current(gpu_id), cuda.setting_up:
        address = int(checked(driver.cuMemAlloc(max(count, _LEAST_BYTES))))
    return Block(address, _free, gpu_id, driver.cuMemFree, address)


def passing(count: int, gpu_id: int) -> Block:
    """Quick to get and to free, both in the order of the default stream. The GPU must be the current one."""
    address = int(checked(driver.cuMemAllocFromPoolAsync(max(count, _LEAST_BYTES), _pool(gpu_id), DEFAULT_STREAM)))
    return Block(address, _free, gpu_id, driver.cuMemFreeAsync, address, DEFAULT_STREAM)


class GraphMemory:
    """For CUDA graphs that never run at once. A graph goes on using what it freed, so only another of them may get it.

    Sizes are rounded up to a power of two, so that graphs of similar sizes share.
    """

    def __init__(self, gpu_id: int) -> None:
        self._gpu_id = gpu_id
        self._idle: dict[int, list[Block]] = defaultdict(list)

    def take(self, count: int) -> Block:
        count = 1 << (max(count, _LEAST_BYTES) - 1).bit_length()
        idle = self._idle[count]
        block = idle.pop() if idle else lasting(count, self._gpu_id)
        return Block(block.address, idle.append, block)


@cache
def _pool(gpu_id: int) -> Any:
    """The default pool returns its memory at every synchronisation, and getting it again takes longer than a call."""
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu_id
    pool = checked(driver.cuMemPoolCreate(properties))
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    checked(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(2**64 - 1)))
    return pool


def _free(gpu_id: int, free: Callable[..., Any], *arguments: int) -> None:
    if int(driver.cuCtxGetCurrent()[1] or 0) == primary_context(gpu_id):
        free(*arguments)
    else:
        with made_current(gpu_id):
            free(*arguments)
