"""The time to refit BERT-base, verification included, and how the result compares with a plain, fresh compile.

usage: python benchmarks/refit.py [--backend fused] [--model bert] [--time-budget SECONDS]
"""

import argparse
import copy
import json
import tempfile
import time
from pathlib import Path

import models
import safetensors.torch
import torch
from quiet import quiet

import kilnrt
from kilnrt.planner.timing import interleaved_ms
from kilnrt.runtime.tensorrt_library import find_library


def error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def trained_on(model):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.mul_(1 + torch.randn_like(parameter) * 0.1)
    return other


def timed(fast, weights):
    started = time.perf_counter()
    report = fast.refit(weights)
    seconds = time.perf_counter() - started
    stages = {name: round(value, 3) for name, value in report.seconds.items() if name != "total"}
    return {"seconds": round(seconds, 3), "rebuilt": report.rebuilt, "stages": stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="fused")
    parser.add_argument("--model", default="bert", choices=models.MODELS)
    parser.add_argument("--time-budget", type=float, help="For compiling. 0 skips tuning, which refit does not need.")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, draw = models.create(arguments.model, device)
    x, first, second = draw(1), trained_on(model), trained_on(model)
    options = {"precision": "fp16", "backends": [arguments.backend], "time_budget": arguments.time_budget}
    fast = kilnrt.compile(model, (x,), refittable=True, **options)
    fast.warmup()

    def show(name, figures):
        print(json.dumps({name: figures}), flush=True)

    show("setting", [str(fast.report.device), fast.report.plan, str(find_library())])
    adapted = {key: t for key, t in second.state_dict().items() if key.endswith(("query.weight", "value.weight"))}
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_model(first, path := str(Path(folder, "new.safetensors")))
        with quiet():
            show("first refit, from a state dict on the GPU", timed(fast, second.state_dict()))
            show("from a safetensors file", timed(fast, path))
            if adapted:
                show("query and value weights alone", timed(fast, adapted))
            show("from a state dict again", timed(fast, second.state_dict()))
    wanted, found = second(x), fast(x)
    show("error against the source", {"refitted": error(found, wanted), "old weights": error(model(x), wanted)})
    fresh = kilnrt.compile(second, (x,), **options)
    show("fresh compile", {"error against the source": error(fresh(x), wanted), "distance": error(found, fresh(x))})
    if device == "cuda":
        with quiet():
            show("ms a call", interleaved_ms({"refitted": lambda: fast(x), "fresh": lambda: fresh(x)}, x.device))


if __name__ == "__main__":
    main()
