"""Saves that are killed or run out of room. It forks and sets limits, so it runs as a process of its own."""

import itertools
import json
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import kilnrt

X = torch.ones(1, 512)


def holds(path):
    """Which of the models a file answers as."""
    found = kilnrt.load(path, device="cpu")(X)
    (index,) = [index for index, model in enumerate(MODELS) if torch.equal(found, model(X))]
    return index


def killed(path):
    started = time.perf_counter()
    MODELS[1].save(path)
    seconds, moments, outcomes = time.perf_counter() - started, random.Random(0), []
    while len(outcomes) < 30 or (
        len(outcomes) < 300 and len({model for model, in_the_middle in outcomes if in_the_middle}) < 2
    ):
        ready, begun = os.pipe()
        if not (child := os.fork()):
            try:
                for number in itertools.count():
                    MODELS[number % 2].save(path)
                    os.write(begun, b".")
            finally:
                os._exit(1)
        os.close(begun)
        os.read(ready, 1)
        time.sleep(moments.uniform(0, 4 * seconds))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(ready)
        parts = list(path.parent.glob(".kilnrt-*.part"))
        outcomes.append((holds(path), bool(parts)))
        for part in parts:
            part.unlink()
    return outcomes


def refused(path):
    before = path.read_bytes()
    try:
        MODELS[1].save(path)
    except kilnrt.KilnError as error:
        assert path.read_bytes() == before and not list(path.parent.glob(".*"))
        return str(error)
    raise AssertionError("The save found room.")


def limited(path):
    """The kernel refuses a write at each of these bytes: in the first header, the members and the zip's directory."""
    size, (soft, hard), messages = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE), []
    for limit in (0, 10, *random.Random(0).sample(range(size - 1000), 20), size - 200):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        messages.append(refused(path))
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    return messages


def full(path):
    """The folder is a small file system of its own."""
    messages, filler = [], path.with_name("filler")
    for room in (0, 4096, path.stat().st_size // 2, path.stat().st_size - 8192):
        free = os.statvfs(path.parent)
        filler.write_bytes(bytes(free.f_bavail * free.f_frsize - room))
        messages.append(refused(path))
        filler.unlink()
    return messages


if __name__ == "__main__":
    torch.set_num_threads(1)
    MODELS = [kilnrt.compile(torch.nn.Linear(512, 512), (X,), device="cpu") for _ in range(2)]
    target, found = Path(sys.argv[1], "model.kiln"), {}
    for name in sys.argv[2:]:
        MODELS[0].save(target)
        found[name] = globals()[name](target)
        MODELS[1].save(target)
        assert holds(target) == 1
    print(json.dumps(found))
