"""Runs a saved program in Paddle. As a script, it does so for another process, and imports nothing of kilnrt.

It uses the plain executor, because Paddle's predictor always rewrites a program, at times into a wrong or endless one.
"""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
_LOCK = threading.Lock()  # Paddle keeps its mode and its scope in global state.


def import_paddle() -> Any:
    with warnings.catch_warnings(action="ignore"):  # It asks for tools that only its own extensions need.
        import paddle
    return paddle


def load(program: bytes, is_pir: bool, parameters: str | None) -> Run:
    paddle = import_paddle()
    executor, scope = paddle.static.Executor("cpu"), paddle.static.Scope()
    form = paddle.pir_utils.IrGuard if is_pir else paddle.pir_utils.OldIrGuard

    @paddle.base.dygraph.base.switch_to_static_graph
    def in_static_mode(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _LOCK, form(), paddle.static.scope_guard(scope):
            return function(*args, **kwargs)

    with tempfile.TemporaryDirectory() as folder:
        # Paddle goes by the names, and must see the very bytes whose ops were checked.
        prefix = Path(folder, "model")
        prefix.with_suffix(".json" if is_pir else ".pdmodel").write_bytes(program)
        if parameters:
            prefix.with_suffix(".pdiparams").symlink_to(parameters)
        loaded, _, fetched = in_static_mode(paddle.static.load_inference_model, str(prefix), executor)
    return lambda feed: list(map(np.array, in_static_mode(executor.run, loaded, feed, fetched, return_numpy=False)))


def _serve() -> None:
    """The first request loads a program, and each later one runs it. A reply that is text is an error."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    run: Run | None = None
    reply: Any
    while True:  # Until the pipe closes.
        request = pickle.load(sys.stdin.buffer)
        try:
            if run is None:
                run, reply = load(*request), []
            else:
                reply = run(request)
        except Exception as error:
            causes = [line.strip() for line in str(error).splitlines() if "Error: " in line]
            reply = causes[-1] if causes else repr(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
