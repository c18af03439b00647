"""Worker processes that may crash: TensorRT's builder can, and a fault on the GPU spoils a process."""

import gc
import multiprocessing
import time
from collections import Counter, deque
from dataclasses import replace
from multiprocessing.connection import wait

import torch

from opinfo.packs import Checker, Outcome
from opinfo.samples import cases

_PATIENCE_SECONDS = 300
_NO_ENGINE = ("untraced", "refused", "folded")
_SECOND_CHANCES = 4  # Further samples of an operator whose first one reached no engine.


def check_all(packs, device, jobs, deadline, checker=Checker, start_method="fork"):
    """Yields the outcomes and the stages' seconds of each pack of requests, until `deadline` (`time.monotonic`)."""
    context, waiting, idle, busy = multiprocessing.get_context(start_method), deque(packs), [], {}
    gc.freeze()  # Else every collection in a worker walks, and so copies, all that op_db holds.
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                process, pipe = idle.pop() if idle else _start(context, checker, device)
                pipe.send(pack := waiting.popleft())
                busy[pipe] = process, pack, time.monotonic()
            for process, _, started in busy.values():
                if time.monotonic() > started + _PATIENCE_SECONDS:
                    process.kill()
            for pipe in wait(list(busy), timeout=0.5):
                process, pack, _ = busy.pop(pipe)
                try:
                    result = pipe.recv()
                except (EOFError, ConnectionError):
                    process.join()
                    if len(pack) > 1:
                        waiting.extendleft([pack[: len(pack) // 2], pack[len(pack) // 2 :]])
                        continue
                    detail = f"the process ended with status {process.exitcode}"
                    samples = f"#{pack[0].start} to {pack[0].stop} of the seeded order"
                    result = [Outcome(pack[0].operator, pack[0].variant, samples, "failed", detail)], Counter()
                else:
                    idle.append((process, pipe))
                yield result
    finally:
        for process, *_ in [*idle, *busy.values()]:
            process.kill()


def _start(context, checker, device):
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, checker, device), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe, make_checker, device):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    while True:
        requests, checker, start = pipe.recv(), make_checker(device), time.process_time()
        chosen = [case for request in requests for case in cases(request)]
        checker.seconds.update(samples=time.process_time() - start)
        checker.check(chosen)
        reached = {outcome.operator for outcome in checker.outcomes if outcome.kind not in _NO_ENGINE}
        again = [r for r in requests if r.operator not in reached and r.start == 0 and r.variant == "float32"]
        checker.check([case for r in again for case in cases(replace(r, start=r.stop, stop=r.stop + _SECOND_CHANCES))])
        checker.seconds.update({f"all of {requests[0].variant}": time.process_time() - start})
        pipe.send((checker.outcomes, checker.seconds))
