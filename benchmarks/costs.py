"""What kilnrt itself costs on BERT-base: time and host memory to compile, time to load, and time per call.

The cold compile starts from an empty cache. The warm one and the load each run in a new process.

usage: python benchmarks/costs.py [--precision fp16] [--backends tensorrt ...]
"""

import argparse
import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from cuda.bindings import driver
from quiet import quiet

import kilnrt
from kilnrt.core.events import PhaseFinished
from kilnrt.core.store import Store
from kilnrt.planner.timing import interleaved_ms


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def bert():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).eval()
        ids, mask = torch.randint(0, 30000, (1, 128)), (torch.arange(128) < 100).long()[None]
    return model, {"input_ids": ids, "attention_mask": mask}


def compiled(model, inputs, arguments, idle):
    """Memory is counted from `idle`, the peak after the imports."""
    peaks, seconds = {"start": round(peak_mib() - idle)}, {}

    def note(event):
        if isinstance(event, PhaseFinished):
            seconds[event.name] = seconds.get(event.name, 0) + event.seconds
            if (peak := round(peak_mib() - idle)) > max(peaks.values()) + 5:
                peaks[event.name] = peak

    settings = {"precision": arguments.precision, "backends": arguments.backends, "cache": arguments.folder}
    start = time.perf_counter()
    fast = kilnrt.compile(model, inputs, on_event=note, **settings)
    figures = {"compile_s": time.perf_counter() - start, "cache": fast.report.cache, "plan": fast.report.plan}
    weights, peak = sum(parameter.nbytes for parameter in model.parameters()) / 2**20, peak_mib() - idle
    return fast, figures | {
        "phases_s": {name: round(spent, 2) for name, spent in seconds.items() if spent > 0.03},
        "peak_mib": peak,
        "peak_in_weights": peak / weights,
        "peak_mib_after": peaks,
    }


def cold(arguments):
    idle, (model, inputs) = peak_mib(), bert()
    model(**inputs)
    fast, figures = compiled(model, inputs, arguments, idle)
    figures["cache_mib"] = sum(entry.bytes for entry in Store.of(arguments.folder).entries()) / 2**20
    fast.save(Path(arguments.folder, "bert.kiln"))
    (graph,) = fast._executor.replayers[0].graphs.values()
    calls = {"call": lambda: fast(**inputs), "replay": lambda: driver.cuGraphLaunch(graph.executable, 0)}
    turns = [interleaved_ms(calls, torch.device("cuda")) for _ in range(15)]
    added = sorted((turn["call"] - turn["replay"]) * 1e3 for turn in turns)
    return figures | {
        "call_ms": statistics.median(turn["call"] for turn in turns),
        "added_us": {"least": added[0], "median": statistics.median(added), "most": added[-1]},
    }


def warm(arguments):
    """The model has not run before, so the compile also pays for starting cuBLAS and loading PyTorch's kernels."""
    idle, (model, inputs) = peak_mib(), bert()
    with quiet():
        return compiled(model, inputs, arguments, idle)[1]


def load(arguments):
    start = time.perf_counter()
    kilnrt.load(Path(arguments.folder, "bert.kiln"))
    return {"load_s": time.perf_counter() - start}


STAGES = {"cold": cold, "warm": warm, "load": load}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--stage", choices=STAGES, help="Run only this one, with the cache in --folder.")
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    if arguments.stage is None:
        with tempfile.TemporaryDirectory() as folder:
            for stage in STAGES:
                subprocess.run([sys.executable, *sys.argv, "--folder", folder, "--stage", stage], check=True)
        return
    torch.set_grad_enabled(False)
    for module in ("kilnrt.api", "tensorrt_rtx", "transformers.models.bert.modeling_bert"):
        importlib.import_module(module)
    print(json.dumps({arguments.stage: STAGES[arguments.stage](arguments)}, indent=1), flush=True)


if __name__ == "__main__":
    main()
