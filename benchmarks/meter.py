"""Measures a block: its time, the CPU time that is kilnrt's own, and the memory that it adds."""

import ctypes
import gc
import mmap
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

_INTERVAL = 0.004
# Below these functions the work is a library's. So is all of importing, which a process does once.
_LIBRARY_ENTRIES = {
    ("torch/export/__init__.py", "export"),
    ("torch/export/exported_program.py", "run_decompositions"),
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"),
    ("kilnrt/backends/tensorrt/progress.py", "interruptible"),
    ("kilnrt/backends/fused/compiler.py", "compile_all"),
    ("torch/nn/modules/module.py", "_call_impl"),
    ("onnxruntime/capi/onnxruntime_inference_collection.py", "_create_inference_session"),
    ("meter.py", "_collected"),
    ("<frozen importlib._bootstrap>", "_find_and_load"),
}
_ENTRY_NAMES = {name for _, name in _LIBRARY_ENTRIES}


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def _collected(*_):
    """Takes the sample that fell due in the garbage collector, which walks torch's objects in whatever code runs."""


def _own_function(frame):
    """The function of kilnrt that answers for a stack. It does so for its calls into torch.fx, zipfile and the like."""
    innermost, found = frame, None
    while frame:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if name in _ENTRY_NAMES and any(file.endswith(end) and name == own for end, own in _LIBRARY_ENTRIES):
            return None
        if found is None and "/src/kilnrt/" in file.replace("/site-packages/", "/src/"):
            found = f"{file.rpartition('/kilnrt/')[2]}:{name}"
            if frame is innermost and name != "interruptible":  # Also when a library has called back.
                return found
        frame = frame.f_back
    return found


@contextmanager
def measured():
    """Yields a dict, which has the figures once the block ends."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Else a stage could hide in what the one before it freed.
    figures, own, finished = {}, Counter(), threading.Event()
    peak = before = resident_mib()

    def watch_memory():
        nonlocal peak
        while not finished.wait(5 * _INTERVAL):
            peak = max(peak, resident_mib())

    def sample(_, frame):
        nonlocal sampled
        now = time.process_time()
        spent, sampled = now - sampled, now  # First, since the next signal may interrupt this handler.
        function = _own_function(frame)
        own[function] += spent

    gc.callbacks.append(_collected)
    (watcher := threading.Thread(target=watch_memory)).start()
    signal.signal(signal.SIGPROF, sample)
    signal.siginterrupt(signal.SIGPROF, False)
    started, first = time.perf_counter(), (sampled := time.process_time())
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)
    try:
        yield figures
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        seconds, cpu = time.perf_counter() - started, time.process_time() - first
        gc.callbacks.remove(_collected)
        finished.set()
        watcher.join()
        peak = max(peak, resident_mib())
        own.pop(None, 0)
        figures |= {"seconds": seconds, "cpu": cpu, "own": own.total(), "added_mib": peak - before, "peak_mib": peak}
        figures["hottest"] = {name: round(spent, 2) for name, spent in own.most_common(6)}
