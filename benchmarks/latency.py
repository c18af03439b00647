"""Times kilnrt's public call beside its peers, in FP16: `python benchmarks/latency.py --json results.json`.

Each runner of each row compiles in a process of its own, all at once. When all are ready they are timed
one at a time, taking turns, with a wait for the GPU after every call.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

from quiet import quiet

ROUNDS, CALLS_PER_TURN, WARM_CALLS = 8, 25, 5


def prepare(model_name, batch, runner):
    """What to build, the inputs to call it on in turn, the FP32 answer to the second, and facts about the model."""
    import torch
    from models import create
    from runners import RUNNERS
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model, draw = create(model_name, "cuda")
    inputs = [draw(batch) for _ in range(4)]
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact, FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        torch.backends.mha.set_fastpath_enabled(False)  # The counter cannot see into it.
        truth = model(inputs[1])
        torch.backends.mha.set_fastpath_enabled(True)
    tables = [module.weight for module in model.half().modules() if isinstance(module, torch.nn.Embedding)]
    weight_bytes = sum(weight.nbytes for weight in set(model.parameters()) - set(tables))
    inputs = [(x.half() if x.is_floating_point() else x,) for x in inputs]
    facts = {"weight_bytes": weight_bytes, "operations": counter.get_total_flops()}
    return partial(RUNNERS[runner], model), inputs, truth, facts


def serve(connection, prepare, entry, site):
    """Prepares one runner, reports on it, and then times a turn whenever asked."""
    warnings.simplefilter("ignore")
    sys.path[:0] = site
    import torch

    torch.set_grad_enabled(False)
    try:
        build, inputs, truth, facts = prepare(*entry)
        start = time.perf_counter()
        call = build(*inputs[0])
        facts |= {"compile_s": time.perf_counter() - start, "gpu": torch.cuda.get_device_name()}
        facts["error"] = float((call(*inputs[1]).float() - truth).norm() / truth.norm())
        facts["tensorrt"] = getattr(sys.modules.get("tensorrt_rtx"), "__version__", None)
        if hasattr(call, "report"):
            facts["report"] = call.report.to_dict()
        torch.cuda.synchronize()
    except Exception:
        connection.send({"failure": traceback.format_exc()})
        return
    connection.send(facts)
    while connection.recv():
        times = []
        for index in range(WARM_CALLS + CALLS_PER_TURN):
            start = time.perf_counter()
            call(*inputs[index % len(inputs)])
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
        connection.send(times[WARM_CALLS:])


def measure(prepare, entries, arguments):
    """Each entry is (model, batch, runner). A runner that is not ready in time has failed."""
    # Many processes compile at once, so each keeps to few cores.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="2")
    rows = list(dict.fromkeys(entry[:2] for entry in entries))
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + arguments.patience
    workers, processes, results = {}, {}, {}
    for key in entries:
        workers[key], theirs = context.Pipe()
        site = [arguments.other_tensorrt] * key[2].startswith("other-")
        settings = (
            {"LD_LIBRARY_PATH": f"{site[0]}/tensorrt_rtx_libs:{os.getenv('LD_LIBRARY_PATH', '')}"} if site else {}
        )
        settings |= {"TORCHINDUCTOR_COMPILE_THREADS": "8"} if key[2].endswith("-max") else {}
        processes[key] = context.Process(target=serve, args=(theirs, prepare, key, site))
        with mock.patch.dict(os.environ, settings):
            processes[key].start()
        theirs.close()
    for key, worker in workers.items():
        results[key] = dict(zip(("model", "batch", "runner"), key, strict=True)) | _receive(worker, deadline)
        if "failure" in results[key]:
            print(*key, results[key]["failure"], file=sys.stderr, flush=True)
            processes[key].kill()
    print("All have compiled. Timing.", file=sys.stderr, flush=True)
    for row in rows:
        times = {key: [] for key in workers if key[:2] == row and "failure" not in results[key]}
        with quiet():
            for _ in range(ROUNDS):
                for key in times:
                    workers[key].send(True)
                    times[key] += workers[key].recv()
        for key, samples in times.items():
            results[key]["ms"] = statistics.median(samples)
    for process in processes.values():
        process.kill()
    ordered = sorted(results.values(), key=lambda result: rows.index((result["model"], result["batch"])))
    if arguments.json:
        arguments.json.write_text(json.dumps(ordered, indent=1))
    show(ordered)


def _receive(worker, deadline):
    try:
        return worker.recv() if worker.poll(max(deadline - time.monotonic(), 0)) else {"failure": "not ready in time"}
    except EOFError:
        return {"failure": "the process died"}


def show(results):
    print(f"{'model':16}{'batch':>6}  {'runner':22}{'ms':>8}{'error':>9}{'compile s':>11}  best peer / this")
    for result in results:
        head = f"{result['model']:16}{result['batch']:6}  {result['runner']:22}"
        if "failure" in result:
            print(head, "failed:", result["failure"][-600:])
            continue
        row = [r for r in results if (r["model"], r["batch"]) == (result["model"], result["batch"]) and "ms" in r]
        peers = [r["ms"] for r in row if "report" not in r]
        verdict = (
            f"{min(peers) / result['ms']:.2f} ({result['report']['plan']})" if peers and "report" in result else ""
        )
        print(f"{head}{result['ms']:8.3f}{result['error']:9.4f}{result['compile_s']:11.1f}  {verdict}")


def command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="a file for the full results")
    parser.add_argument("--patience", type=float, default=1800, help="seconds to wait for the compilations")
    parser.add_argument("--other-tensorrt", help="a folder with a second tensorrt_rtx, as `pip install --target` makes")
    return parser


def main():
    from models import FURTHER_ROWS, MAIN_ROWS
    from runners import AUTO_ROWS, DEFAULT_RUNNERS, MAX_AUTOTUNE_ROWS, RUNNERS

    parser = command_line(__doc__)
    parser.add_argument("rows", nargs="*", help="such as bert:1; the default is all twelve")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS)
    arguments = parser.parse_args()
    rows = [(row.split(":")[0], int(row.split(":")[1])) for row in arguments.rows] or MAIN_ROWS + FURTHER_ROWS
    runners = arguments.runners or DEFAULT_RUNNERS + ["other-tensorrt-onnx"] * bool(arguments.other_tensorrt)
    extras = {} if arguments.runners else {"torch-compile-max": MAX_AUTOTUNE_ROWS, "kilnrt-auto": AUTO_ROWS}
    slow = [(*row, runner) for runner, own in extras.items() for row in rows if row in own]
    measure(prepare, slow + [(*row, runner) for runner in runners for row in rows], arguments)


if __name__ == "__main__":
    main()
