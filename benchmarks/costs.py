"""What kilnrt itself costs on BERT-base: time and host memory to compile, time to load, and time per call.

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

import kilnrt
from kilnrt.core.events import PhaseFinished
from kilnrt.planner.timing import interleaved_ms

LOAD = "import sys, time, kilnrt.api; t = time.time(); kilnrt.load(sys.argv[1]); print(time.time() - t)"


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--backends", nargs="+")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for module in ("kilnrt.api", "tensorrt_rtx", "transformers.models.bert.modeling_bert"):
        importlib.import_module(module)
    figures = {"idle_import_mib": peak_mib()}
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).eval()
        inputs = {
            "input_ids": torch.randint(0, 30000, (1, 128)),
            "attention_mask": (torch.arange(128) < 100).long()[None],
        }
    model(**inputs)
    figures["weights_mib"] = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    figures["after_one_eager_call_mib"] = peak_mib()

    def note_peak(event):
        if isinstance(event, PhaseFinished) and event.name in ("run source", "build engine", "load engine"):
            figures[f"peak_after_{event.name.replace(' ', '_')}_mib"] = peak_mib()

    start = time.perf_counter()
    fast = kilnrt.compile(
        model, inputs, precision=arguments.precision, backends=arguments.backends, on_event=note_peak, cache=False
    )
    figures |= {"compile_s": time.perf_counter() - start, "peak_mib": peak_mib(), "stages_s": fast.report.seconds}

    (graph,) = fast._executor.replayers[0].graphs.values()
    calls = {"call": lambda: fast(**inputs), "replay": lambda: driver.cuGraphLaunch(graph.executable, 0)}
    turns = [interleaved_ms(calls, torch.device("cuda")) for _ in range(15)]
    added = sorted((turn["call"] - turn["replay"]) * 1e3 for turn in turns)
    figures |= {
        "plan": fast.report.plan,
        "call_ms": statistics.median(turn["call"] for turn in turns),
        "added_us": {"least": added[0], "median": statistics.median(added), "most": added[-1]},
    }

    print(json.dumps(figures, indent=1), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        fast.save(path := Path(folder) / "bert.kiln")
        print("Seconds to load in a new process, after imports:", flush=True)
        subprocess.run([sys.executable, "-c", LOAD, path], check=True)


if __name__ == "__main__":
    main()
