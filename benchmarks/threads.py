"""Calls a second from one thread and from eight, on device tensors and on NumPy arrays, in FP16 at batch 1.

usage: python benchmarks/threads.py [bert] [--runners kilnrt tensorrt-onnx] [--contexts 4] [--time-budget SECONDS]

Every thread waits for each of its results. On device tensors, each has a stream of its own. A peer has one CUDA graph,
so its calls take turns on one stream, and torch's plain copies take NumPy arrays there and back.
"""

import argparse
import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from models import MODELS, create
from quiet import quiet
from runners import RUNNERS, compiled

PEERS = [name for name in RUNNERS if not name.startswith("kilnrt")]


def with_kilnrt(fast):
    def on_device(x):
        fast(x)
        torch.cuda.current_stream().synchronize()

    return on_device, fast


def with_peer(call):
    lock, shared = threading.Lock(), torch.cuda.Stream()

    def on_device(x):
        with lock, torch.cuda.stream(shared):
            call(x)
            finished = shared.record_event()
        finished.synchronize()

    def on_numpy(x):
        with lock:
            return call(torch.from_numpy(x)).cpu().numpy()

    return on_device, on_numpy


def measure(call, x, streams, seconds):
    """Calls a second, and a call's median time in microseconds. There is a thread for each stream."""
    start = threading.Barrier(len(streams))

    def work(stream):
        with torch.cuda.stream(stream), torch.no_grad():
            call(x)
            start.wait()
            times = [time.perf_counter()]
            while times[-1] - times[0] < seconds:
                call(x)
                times.append(time.perf_counter())
        return times

    with ThreadPoolExecutor(len(streams)) as pool:
        runs = list(pool.map(work, streams))
    latencies = [after - before for times in runs for before, after in itertools.pairwise(times)]
    elapsed = max(times[-1] for times in runs) - min(times[0] for times in runs)
    return len(latencies) / elapsed, statistics.median(latencies) * 1e6


def queued(call, x, streams, count=200):
    """Calls a second from one thread that never waits. This is the GPU's limit, with no thread to wake."""
    rates = []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream in itertools.islice(itertools.cycle(streams), count):
            torch.cuda.set_stream(stream)
            call(x)
        torch.cuda.synchronize()
        rates.append(count / (time.perf_counter() - start))
    torch.cuda.set_stream(torch.cuda.default_stream())
    return rates[-1]


def report(calls, x, seconds):
    streams = [torch.cuda.Stream() for _ in range(8)]
    print(f"{'runner':20}{'input':8}{'1 thread: calls/s':>18}{'µs':>7}{'8 threads: calls/s':>20}{'µs':>7}")
    for name, pair in calls.items():
        for kind, call, given in zip(("device", "NumPy"), pair, (x, x.cpu().numpy()), strict=True):
            one, eight = (measure(call, given, streams[:count], seconds) for count in (1, 8))
            print(f"{name:20}{kind:8}{one[0]:18.0f}{one[1]:7.0f}{eight[0]:20.0f}{eight[1]:7.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="bert", choices=MODELS)
    parser.add_argument("--runners", nargs="+", choices=["kilnrt", *PEERS], default=["kilnrt", "tensorrt-onnx"])
    parser.add_argument("--contexts", type=int, default=4)
    parser.add_argument("--time-budget", type=float, help="for kilnrt's tuning")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each figure")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    model, draw = create(arguments.model, "cuda")
    x = draw(1)
    x, model = x.half() if x.is_floating_point() else x, model.half()
    calls = {name: with_peer(RUNNERS[name](model, x)) for name in arguments.runners if name in PEERS}
    if fast := "kilnrt" in arguments.runners and compiled(time_budget=arguments.time_budget)(model, x):
        fast.max_contexts = arguments.contexts
        fast.warmup()
        calls[f"kilnrt, {fast.report.plan}"] = with_kilnrt(fast)
    print(f"{arguments.model} on {torch.cuda.get_device_name()}")
    with quiet():
        report(calls, x, arguments.seconds)
        for count in (1, arguments.contexts) if fast else ():
            rate = queued(fast, x, [torch.cuda.Stream() for _ in range(count)])
            print(f"kilnrt from one thread that never waits, on {count} stream(s): {rate:.0f} calls/s")


if __name__ == "__main__":
    main()
