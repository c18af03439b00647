"""Progress and cancellation of TensorRT's long calls."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from kilnrt.core.device import Device
from kilnrt.core.events import Events, PhaseAdvanced, PhaseFinished, PhaseStarted
from kilnrt.core.spool import release

T = TypeVar("T")

_CANCEL_SECONDS = 1.0
_RELEASE_SECONDS = 0.03
_LIBC = ctypes.CDLL(None)


def monitor(trt: Any, events: Events) -> Any:
    """An `IProgressMonitor` that sends events. `close()` ends its open phases and cancels the build."""
    stage = events.current_stage

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.started: dict[str, float] = {}
            self.closed = False
            self.lock = threading.RLock()

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            with self.lock:
                if not self.closed:
                    self.started[name] = time.perf_counter()
                    events.send(PhaseStarted(name, parent or stage, steps))

        def step_complete(self, name: str, step: int) -> bool:
            with self.lock:
                if name in self.started:
                    events.send(PhaseAdvanced(name, step + 1))
                return not self.closed

        def phase_finish(self, name: str) -> None:
            with self.lock:
                if name in self.started:
                    events.send(PhaseFinished(name, time.perf_counter() - self.started.pop(name)))

        def close(self) -> None:
            with self.lock:
                self.closed = True
                for name in reversed(list(self.started)):
                    self.phase_finish(name)

    return Monitor()


def interruptible(work: Callable[[], T], device: Device, reads: Any, cancel: Callable[[], None] = lambda: None) -> T:
    """Python handles Ctrl-C only on its main thread and between bytecodes, so the work gets another thread.

    `reads` is the spool that TensorRT copies from. Its pages are given back while that goes on, and so is what
    TensorRT's threads have freed, which glibc would keep.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            if device.gpu_id is not None:
                torch.cuda.set_device(device.gpu_id)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # No daemon: exiting under a thread that is inside TensorRT would crash the interpreter.
    threading.Thread(target=run, name="kilnrt-tensorrt").start()
    try:
        running = True
        while running:
            running = bool(wait([outcome], _RELEASE_SECONDS).not_done)
            release(reads)
            _LIBC.malloc_trim(0)
        return outcome.result()
    except KeyboardInterrupt:
        cancel()
        wait([outcome], _CANCEL_SECONDS)
        raise
