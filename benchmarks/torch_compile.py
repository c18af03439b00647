"""What the torch.compile back end pays on each call to notice changed weights, and for a change, on BERT-base in FP16.

usage: python benchmarks/torch_compile.py [--model bert] [--time-budget SECONDS]
"""

import argparse
import json
import time

import models
import torch
from quiet import quiet

from kilnrt.dynamo import backend
from kilnrt.dynamo.weights import Fingerprint
from kilnrt.planner.timing import interleaved_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert", choices=models.MODELS)
    parser.add_argument("--time-budget", type=float)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    model, draw = models.create(arguments.model, "cuda")
    x, weights = draw(1), list(model.half().parameters())
    x = x.half() if x.is_floating_point() else x
    options = {"backends": ["fused"], "time_budget": arguments.time_budget}
    watching, frozen = (
        torch.compile(model, backend=backend, options=options | {"frozen_weights": flag}) for flag in (False, True)
    )
    fingerprint = Fingerprint(weights)
    calls = {
        "default": lambda: watching(x),
        "frozen_weights": lambda: frozen(x),
        "checksum alone": lambda: fingerprint.start(weights)(),
    }
    for call in calls.values():
        call()
    with quiet():
        figures = {f"{name}, ms": interleaved_ms({name: call}, x.device)[name] for name, call in calls.items()}
        weights[0].data.mul_(1.5)
        started = time.perf_counter()
        found = watching(x)
        figures["the call after a change, s"] = time.perf_counter() - started
    wanted = model(x).float()
    figures["its error"] = float((found - wanted).norm() / wanted.norm())
    print(json.dumps(figures | {"weights, MB": sum(weight.nbytes for weight in weights) / 1e6}, indent=2))


if __name__ == "__main__":
    main()
