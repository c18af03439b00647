"""Gives results back in the array library that the inputs came from."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from cuda.bindings import driver

from kilnrt.core.cuda import checked
from kilnrt.runtime import dlpack
from kilnrt.runtime.arrays import Arrays


def returned(results: list[Any], leaves: list[Any], arrays: Arrays) -> list[Any]:
    """With inputs from several libraries, or from one that has no `from_dlpack`, the results stay the runtime's own.

    A library cannot know that the GPU still reads its arrays, so a call on them waits for the GPU.
    """
    leaves = [leaf for leaf in leaves if not isinstance(leaf, np.ndarray)]
    if all(map(arrays.as_is, leaves)):
        return results
    on_gpu = any(leaf.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.MANAGED) for leaf in leaves)
    if on_gpu and arrays.gpu_id is not None:
        wait(arrays)
    takers = set(map(_from_dlpack, leaves))
    if len(takers) > 1 or (take := takers.pop()) is None:
        return results
    # A library whose arrays were on the host may know no GPU.
    layouts = map(arrays.layout, results)
    return [take(r) if at and (at.gpu_id is not None) == on_gpu else r for r, at in zip(results, layouts, strict=True)]


def wait(arrays: Arrays) -> None:
    """Until the current stream has done its work."""
    if not arrays.is_current():
        with arrays.made_current():
            return wait(arrays)
    checked(driver.cuStreamSynchronize(arrays.stream()))


def paddle_copy(array: Any) -> Any:
    """Paddle must not keep borrowed memory. Its threads free that under a lock, where waiting for the GIL deadlocks."""
    paddle = sys.modules["paddle"]
    copy = paddle.from_dlpack(array).clone()
    if copy.place.is_gpu_place():
        paddle.device.synchronize(f"gpu:{copy.place.gpu_device_id()}")  # The lender may then reuse its memory.
    return copy


def _from_dlpack(leaf: Any) -> Any:
    if isinstance(leaf, getattr(sys.modules.get("paddle"), "Tensor", ())):
        return paddle_copy
    if hasattr(leaf, "__array_namespace__"):
        return leaf.__array_namespace__().from_dlpack
    packages = (sys.modules.get(cls.__module__.partition(".")[0]) for cls in type(leaf).__mro__)
    return next(filter(None, (getattr(package, "__dict__", {}).get("from_dlpack") for package in packages)), None)
