"""How much of a compiled model's time the profiler traces to source layers, and how well its rows add up.

usage: python benchmarks/profile_coverage.py [--models bert ...] [--backends fused ...] [--tune] [--output FOLDER]

The models are compiled side by side, and then measured one at a time. The status is 1 if a target is missed.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import models
import torch

import kilnrt
from kilnrt.planner.timing import interleaved_samples
from kilnrt.reports.table import column, tabulate
from kilnrt.reports.text import percent

LEAST_TRACED, MOST_APART = 0.95, 0.1


@dataclass
class Coverage:
    """`latency_us` is measured as `kilnrt bench` does it, apart from the profile."""

    model: str
    backend: str
    kernels: int
    traced: float = column(show=percent)
    latency_us: float = column("latency µs", show="{:.1f}".format)
    rows_us: float = column("rows µs", show="{:.1f}".format)
    in_layers_us: float = column("in layers", show="{:.1f}".format)
    copies_us: float = column("copies", show="{:.1f}".format)
    gaps_us: float = column("gaps", show="{:.1f}".format)
    host_us: float = column("host", show="{:.1f}".format)
    apart: float = column(show="{:+.1%}".format)


def source(name):
    if name != "ocr":
        model, draw = models.create(name, "cuda")
        return model, draw(1)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import downloads

    return downloads.pp_ocr("rec", "onnx"), torch.rand(1, 3, 48, 320, device="cuda")


def measure(name, backend, arguments, compiled, turn):
    try:
        model, x = source(name)
        budget = None if arguments.tune else 0.001
        fast = kilnrt.compile(model, (x,), precision="fp16", backends=[backend], time_budget=budget, progress=False)
    finally:
        compiled.wait()
    with turn:
        samples = interleaved_samples({"": lambda: fast(x)}, x.device, rounds=10**6, seconds=0.4)[""]
        latency = 1e3 * statistics.median(samples)
        profile = fast.profile(x)
        if arguments.output:
            before = (
                kilnrt.profile(model.half(), (x.half() if x.is_floating_point() else x,)) if name != "ocr" else None
            )
            profile.save(arguments.output / f"{name}-{backend}.html", before)
    tops = [row.time_us for row in profile.rows if not row.depth]
    kernels = sum(row.kind == "kernel" for row in profile.rows)
    total = profile.total_us
    return Coverage(name, backend, kernels, profile.traced, latency, total, *tops[:4], total / latency - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50", "bert", "ocr"], choices=[*models.MODELS, "ocr"])
    parser.add_argument("--backends", nargs="+", default=["tensorrt", "fused"])
    parser.add_argument("--tune", action="store_true", help="tune the fused kernels, which takes longer")
    parser.add_argument("--output", type=Path, help="a folder for each profile's page")
    arguments = parser.parse_args()
    cases, rows = list(itertools.product(arguments.models, arguments.backends)), []
    context = multiprocessing.get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(len(cases), context) as pool:
        compiled, turn = shared.Barrier(len(cases)), shared.Lock()
        for result in [pool.submit(measure, *case, arguments, compiled, turn) for case in cases]:
            try:
                rows.append(result.result())
                print(rows[-1], file=sys.stderr, flush=True)
            except Exception:
                traceback.print_exc()
    print(torch.cuda.get_device_name(), tabulate(rows), sep="\n")
    sys.exit(sum(row.traced >= LEAST_TRACED and abs(row.apart) <= MOST_APART for row in rows) < len(cases))


if __name__ == "__main__":
    main()
