"""What every stage and command costs in time and memory, as a model grows.

usage: python benchmarks/stages.py [--ops 10 1000 10000] [--shapes stack] [--stages capture passes ...] [--json FILE]

It ends with the status 1 if a stage fails, or if its own time or memory grows over 1.2 times as fast as the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each group has a process of its own. Its later stages build on the earlier ones.
_GROUPS = (
    "capture passes weights partition translate build lower", "eager verify", "onnx", "paddle", "pt2", "calibrate",
    "compile save load profile refit cached",
)  # fmt: skip
CALLS = " ".join(_GROUPS).split()
COMMANDS = {
    "import kilnrt": None,
    "kilnrt --help": "--help",
    "kilnrt explain": "explain model.onnx",
    "kilnrt build": "build model.onnx -o built.kiln --cache-dir commands {options}",
    "kilnrt build, cached": "build model.onnx -o built.kiln --cache-dir commands {options}",
    "kilnrt build, int8": "build model.onnx -o int8.kiln --no-cache --precision int8 --data batch.npz --backends eager",
    "kilnrt inspect": "inspect built.kiln",
    "kilnrt run": "run built.kiln",
    "kilnrt bench": "bench built.kiln",
    "kilnrt profile": "profile built.kiln",
    "kilnrt compare": "compare model.onnx built.kiln",
    "kilnrt refit": "refit built.kiln weights.safetensors -o refitted.kiln",
}
_ALLOWED_GROWTH = 1.2
# Below these, a figure is mostly the sampling interval and the allocator's slack.
_FLOORS = {"own": 0.05, "added_mib": 16}


def calls(shape, ops, folder, backends, names):
    script = Path(__file__).with_name("stage_calls.py")
    command = [sys.executable, script, json.dumps([shape, ops, folder, backends, names])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield from (json.loads(line) for line in process.stdout if line.startswith('{"stage"'))
    if process.returncode:
        yield {"stage": "process", "error": f"it ended with the status {process.returncode}"}


def command(name, folder, backends):
    """All of a command's time counts as kilnrt's. Its peak starts from this process's, which imports no torch."""
    options = " ".join(f"--backends {backend}" for backend in backends or ())
    words = ["-m", "kilnrt", *COMMANDS[name].format(options=options).split()] if COMMANDS[name] else ["-c", name]
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *words], cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, cpu, peak = time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        errors.seek(0)
        figures = {"seconds": seconds, "cpu": cpu, "own": cpu, "added_mib": peak, "peak_mib": peak}
        return {"stage": name} | ({"error": errors.read()[-400:]} if status else figures)


def measure(shape, ops, names, backends):
    commands = [name for name in COMMANDS if name in names]
    with tempfile.TemporaryDirectory() as folder:
        groups = [[name for name in group.split() if name in names] for group in _GROUPS]
        for group in filter(None, [*groups, ["files"] * bool(commands)]):
            yield from calls(shape, ops, folder, backends, group)
        yield from (command(name, folder, backends) for name in commands)


def growth(small, large, figure):
    return max(large[figure], _FLOORS[figure]) / max(small[figure], _FLOORS[figure])


def line(row, smaller):
    start = f"{row['shape']:13}{row['ops']:>6} {row['stage']:21}"
    if "error" in row:
        return start + row["error"]
    grown = "".join(f"{growth(smaller, row, figure):6.1f}x" if smaller else " " * 7 for figure in _FLOORS)
    return start + "{seconds:8.2f}{cpu:8.2f}{own:8.2f}{added_mib:8.0f}{peak_mib:8.0f}".format(**row) + grown


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", nargs="+", type=int, default=[10, 1000, 10_000])
    parser.add_argument("--shapes", nargs="+", default=["stack"], help="of stage_models.py; files need a stack")
    parser.add_argument("--stages", nargs="+", choices=[*CALLS, *COMMANDS, "calls", "commands"], metavar="STAGE")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*CALLS, *COMMANDS], metavar="STAGE")
    parser.add_argument("--backends", nargs="+", help="for compile and what follows it")
    parser.add_argument("--hottest", action="store_true", help="name the functions that take the time")
    parser.add_argument("--json", type=Path, help="a file for the figures, a line each")
    arguments = parser.parse_args()
    groups = {"calls": CALLS, "commands": COMMANDS}
    names = {name for given in arguments.stages or groups for name in groups.get(given, [given])} - set(arguments.skip)
    print(f"{'shape':13}{'ops':>6} {'stage':21} seconds     cpu     own   added    peak  own and added grew")
    failed = False
    for shape in arguments.shapes:
        last = {}
        for ops in sorted(arguments.ops):
            for row in measure(shape, ops, names, arguments.backends):
                row |= {"shape": shape, "ops": ops}
                smaller = last.get(row["stage"])
                print(line(row, smaller), row.get("hottest", "") if arguments.hottest else "", flush=True)
                if arguments.json:
                    with arguments.json.open("a") as file:
                        print(json.dumps(row), file=file)
                if "error" in row:
                    failed = True
                    continue
                last[row["stage"]] = row
                allowed = smaller and _ALLOWED_GROWTH * ops / smaller["ops"]
                failed |= bool(smaller) and any(growth(smaller, row, figure) > allowed for figure in _FLOORS)
    sys.exit(failed)


if __name__ == "__main__":
    main()
