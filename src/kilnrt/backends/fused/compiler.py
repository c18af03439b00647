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
from pathlib import Path

from kilnrt.backends.fused.source import Kernel
from kilnrt.runtime.kernels import Binary

_MAX_WORKERS = 32


def compile_all(
    kernels: Sequence[Kernel], capability: int, advance: Callable[[int], None] = lambda _: None
) -> list[Binary | str]:
    """A binary for each kernel, or the reason that it has none. Triton keeps its own cache on disk."""
    count = min(len(os.sched_getaffinity(0)), len(kernels), _MAX_WORKERS)
    own, started = threading.local(), []

    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def start() -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), folder.name]
        settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
        pipe, silent = subprocess.PIPE, subprocess.DEVNULL
        started.append(
            worker := subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=silent, text=True, env=settings)
        )
        return worker

    def compile_one(kernel: Kernel) -> Binary | str:
        if not hasattr(own, "worker") or own.worker.poll() is not None:
            own.worker = start()
        worker = own.worker
        assert worker.stdin and worker.stdout
        request = {name: getattr(kernel, name) for name in ("source", "signature", "warps", "stages", "registers")}
        print(json.dumps(request | {"capability": capability}), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            worker.wait()
            return "Triton's compiler crashed"
        reply = json.loads(line)
        return reply.get("error") or Binary(
            base64.b64decode(reply["cubin"]), reply["shared_bytes"], 32 * kernel.warps, reply["boxes"]
        )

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
