"""Worker processes that may crash: TensorRT's builder can, and a fault on the GPU spoils a process."""

import gc
import multiprocessing
import time
from collections import Counter, deque
from multiprocessing.connection import wait

from opinfo.lists import Outcome

_PATIENCE_SECONDS = 300


def check_all(packs, device, jobs, deadline, checker=None):
    """Yields the outcomes and the stages' seconds of each pack of requests, until `deadline` (`time.monotonic`)."""
    waiting, idle, busy = deque(packs), [], {}
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                process, pipe = idle.pop() if idle else _start(checker, device)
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


def _start(checker, device):
    """This process has not imported torch, so it has not started CUDA and may be forked."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_serve, args=(theirs, checker, device), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe, make_checker, device):
    import torch

    from opinfo.packs import Checker

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    gc.freeze()  # Else every collection walks all that op_db holds.
    while True:
        requests, checker, start = pipe.recv(), (make_checker or Checker)(device), time.process_time()
        checker.serve(requests)
        checker.seconds.update({f"all of {requests[0].variant}": time.process_time() - start})
        pipe.send((checker.outcomes, checker.seconds))
