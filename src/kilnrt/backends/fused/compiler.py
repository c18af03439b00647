"""Compiles kernels in parallel. Triton's front end holds the interpreter lock, so each core gets a process."""

from __future__ import annotations

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from kilnrt.backends.fused.source import Kernel
from kilnrt.core.store import Store, digest
from kilnrt.runtime.kernels import Binary

_MAX_WORKERS = 32
_WORKER = Path(__file__).with_name("worker.py")
_NO_STORE = Store()


def compile_all(
    kernels: Sequence[Kernel],
    capability: int,
    advance: Callable[[int], None] = lambda _: None,
    store: Store = _NO_STORE,
) -> list[Binary | str]:
    """A binary for each kernel, or the reason that it has none."""
    count = min(len(os.sched_getaffinity(0)), len(kernels), _MAX_WORKERS)
    own, started = threading.local(), []

    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    switches = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_") and "CACHE" not in item[0])
    compiler = digest([version("triton"), _WORKER.read_text(), switches])

    def start() -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(_WORKER), folder.name]
        # Triton's own cache has no bound, so it lasts only where the user has given it a place.
        settings = {"TRITON_CACHE_DIR": folder.name, **os.environ} | {
            "TRITON_INTERPRET": "0",
            "TRITON_DISABLE_LINE_INFO": "1",
        }
        pipe, silent = subprocess.PIPE, subprocess.DEVNULL
        started.append(
            worker := subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=silent, text=True, env=settings)
        )
        return worker

    def compile_one(kernel: Kernel) -> Binary | str:
        request = {name: getattr(kernel, name) for name in ("source", "signature", "warps", "stages", "registers")}
        request["capability"] = capability
        if stored := store.read("kernels", key := digest([compiler, request])):
            return Binary(stored[1], *stored[0])
        if not hasattr(own, "worker") or own.worker.poll() is not None:
            own.worker = start()
        worker = own.worker
        assert worker.stdin and worker.stdout
        print(json.dumps(request), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            worker.wait()
            return "Triton's compiler crashed"
        reply = json.loads(line)
        if "error" in reply:
            return reply["error"]
        cubin, settings = base64.b64decode(reply["cubin"]), (reply["shared_bytes"], 32 * reply["warps"], reply["boxes"])
        store.write("kernels", key, settings, cubin)
        return Binary(cubin, *settings)

    pool, results = ThreadPoolExecutor(max(count, 1)), []
    try:
        for result in pool.map(compile_one, kernels):
            results.append(result)
            advance(len(results))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in started:
            worker.kill()
            worker.wait()
        folder.cleanup()
    return results
