"""How long the profiler takes on a model of very many small ops, and how much of that torch's tracing is.

usage: python benchmarks/profile_scale.py [--ops 10000] [--device cpu] [--compiled]
"""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

import kilnrt


@contextmanager
def timed(what):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)", flush=True)


class TimedTrace(torch.profiler.profile):
    def start(self):
        self.timer = timed("  tracing")
        self.timer.__enter__()
        super().start()

    def stop(self):
        super().stop()
        self.timer.__exit__(None, None, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compiled", action="store_true", help="profile the eager plan too")
    arguments = parser.parse_args()
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(arguments.ops // 2)]
    model, x = nn.Sequential(*blocks).to(arguments.device).eval(), torch.randn(4, 16, device=arguments.device)
    kilnrt.profile(blocks[0], (x,))  # Imports, and the device's limits.
    torch.profiler.profile = TimedTrace
    subjects = {"uncompiled": model}
    if arguments.compiled:
        subjects["compiled"] = kilnrt.compile(model, (x,), backends=["eager"], device=arguments.device)
    for name, subject in subjects.items():
        with timed(f"profile, {name}"):
            profile = kilnrt.profile(subject, (x,))
        with timed(f"print {sum(row.kind == 'op' for row in profile.rows)} ops"):
            str(profile), profile.table("tree", width=120)
        with timed("save in four formats"), tempfile.TemporaryDirectory() as folder:
            for ending in ("html", "csv", "json", "trace.json"):
                profile.save(Path(folder, f"profile.{ending}"))


if __name__ == "__main__":
    main()
