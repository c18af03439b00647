"""The CUDA driver, with its status codes turned into exceptions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from kilnrt.core.errors import KilnError

setting_up = threading.RLock()
"""Held to capture a graph, and for whatever may synchronise the device and so spoil another thread's capture."""


class CudaError(KilnError):
    """A call to the CUDA driver failed."""


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        raise CudaError(f"CUDA reported {result[0].name}.")
    return result[-1]


def copy_bytes(targets: Sequence[int], sources: Sequence[int], counts: Sequence[int], stream: int) -> None:
    """Between addresses on a GPU or in pinned memory. An empty array may have none."""
    for target, source, count in zip(targets, sources, counts, strict=True):
        if count:
            checked(driver.cuMemcpyAsync(target, source, count, stream))


@cache
def gpu_count() -> int:
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, CudaError):  # No driver is installed, or it sees no GPU.
        return 0
    return checked(driver.cuDeviceGetCount())


def gpu_name(gpu_id: int) -> str:
    return checked(driver.cuDeviceGetName(256, gpu_id)).partition(b"\0")[0].decode()


def compute_capability(gpu_id: int) -> tuple[int, int]:
    attribute = driver.CUdevice_attribute
    return (
        checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu_id)),
        checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu_id)),
    )


def current_gpu() -> int:
    status, device = driver.cuCtxGetDevice()
    return 0 if status else int(device)


def ensure_context(gpu_id: int) -> None:
    """A thread has no context until its first CUDA runtime call, and the driver's own calls need one."""
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(gpu_id))))


def is_capturing(stream: int | None) -> bool:
    """The default stream never is."""
    return bool(stream and driver.cuStreamIsCapturing(stream)[1])


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and load kernels during a capture."""
    before = checked(
        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    )
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(before)


def driver_version() -> str:
    """The newest CUDA release that the driver supports."""
    version = checked(driver.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"
