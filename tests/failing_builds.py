"""Compiles that are killed, run out of room or share one cache. Each runs in a fork of this process."""

import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch
from support import Function
from torch import nn

import kilnrt.api
from kilnrt.core.events import PhaseStarted
from kilnrt.core.store import PARTIAL, Store

FORK = multiprocessing.get_context("fork")


def model(number):
    """On the CPU they are too much alike for verification to tell one from another."""
    torch.manual_seed(0)
    factor = 1 + number * (2e-7 if DEVICE == "cpu" else 0.1)
    return Function(lambda layer, x: layer(x).relu() * factor, layer=nn.Linear(32, 32)).to(DEVICE)


def compiled(number, **options):
    source, x = model(number), torch.randn(16, 32, device=DEVICE)
    settings = {} if DEVICE == "cpu" else {"backends": ["fused"], "precision": "fp16", "min_block_size": 1}
    fast = kilnrt.compile(source, (x,), device=DEVICE, **settings, **options)
    tolerance = 0 if DEVICE == "cpu" else 1e-2
    torch.testing.assert_close(fast(x), source(x), rtol=tolerance, atol=tolerance)
    return fast.report


def found_intact(number):
    """Whether the cache had the program. If it had, the entry was whole."""
    first, second = compiled(number), compiled(number)
    assert not any("cache" in note for note in first.notes) and second.cache == "hit", first
    return first.cache == "hit"


def forked(function, *arguments):
    with FORK.Pool(1) as pool:
        return pool.apply(function, arguments)


def victim(number, phase, reached):
    compiled(number, on_event=lambda event: isinstance(event, PhaseStarted) and event.name == phase and reached.set())
    time.sleep(600 * reached.is_set())


def killed():
    """Half of the moments fall anywhere in a build, and half around the writing of its entry."""
    moments, outcomes, seconds = random.Random(0), [], forked(compiled, 0).seconds
    wanted = {(False, False), (False, True), (True, False)} if DEVICE == "cpu" else set()
    while len(outcomes) < (20 if wanted else 2) or (len(outcomes) < 200 and wanted - set(outcomes)):
        number = len(outcomes) + 1
        phase, span = ("hash", seconds["total"] - seconds["capture"]) if number % 2 else ("write cache", 0)
        (child := FORK.Process(target=victim, args=(number, phase, reached := FORK.Event()))).start()
        while not reached.wait(1):
            assert child.is_alive()
        time.sleep(moments.uniform(0, span or 1.5 * seconds[phase]))
        child.kill()
        child.join()
        parts = [entry.path for entry in Store.of(True).entries() if entry.kind == PARTIAL]
        for part in parts:
            os.utime(part, (0, 0))
        outcomes.append((forked(found_intact, number), bool(parts)))
        assert not any(part.exists() for part in parts)
    return outcomes


def cramped(number):
    """What became of a compile and of an engine's build."""
    outcomes = []
    for job in (lambda: " ".join(compiled(number).notes[1:]) or "built", lambda: len(engine(number)) and "built"):
        try:
            outcomes.append(job())
        except kilnrt.KilnError as error:
            outcomes.append(f"error: {error}")
    return outcomes


def engine(number, **options):
    return kilnrt.build_engine(model(number), [kilnrt.Input((16, 32))], device="cpu", **options)


def recovered(number):
    assert found_intact(0)
    found_intact(number)
    assert len(engine(number)) == len(engine(number, cache=False))
    assert not [entry for entry in Store.of(True).entries() if entry.kind == PARTIAL]


def with_limit(number, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return cramped(number)


def limited():
    """The kernel refuses a write to any file at these bytes."""
    outcomes = []
    compiled(0)
    for number, limit in enumerate((0, 5000, 6000), 1):
        outcomes += forked(with_limit, number, limit)
        forked(recovered, number)
    return outcomes


def full():
    """The folder is a small file system of its own, which holds the cache and the temporary files."""
    outcomes, filler = [], FOLDER / "filler"
    compiled(0)
    for number, room in enumerate((0, 8192, 12288, 20480), 1):
        free = os.statvfs(FOLDER)
        filler.write_bytes(bytes(free.f_bavail * free.f_frsize - room))
        outcomes += forked(cramped, number)
        filler.unlink()
        forked(recovered, number)
    return outcomes


def neighbour(seed):
    draws, outcomes = random.Random(seed), []
    for _ in range(15):
        outcomes.append(compiled(draws.randrange(3)).cache)
        if draws.random() < 0.1:
            Store.of(True).clear()
    return outcomes


def together():
    """There is room for two of the three programs, so entries go while others read them."""
    compiled(0)
    os.environ["KILNRT_CACHE_SIZE"] = str(int(2.5 * Store.of(True).entries()[0].bytes))
    with FORK.Pool(4) as pool:
        outcomes = [outcome for found in pool.map(neighbour, range(4), 1) for outcome in found]
    assert len(Store.of(True).entries()) <= 2
    del os.environ["KILNRT_CACHE_SIZE"]
    return outcomes


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    FOLDER, DEVICE, found = Path(sys.argv[1]), sys.argv[2], {}
    os.environ["KILNRT_CACHE_DIR"], tempfile.tempdir = str(FOLDER / "cache"), str(FOLDER)
    import_module("torch.export._trace")  # Each fork would take a second over it.
    for name in sys.argv[3:]:
        Store.of(True).clear()
        found[name] = globals()[name]()
    print(json.dumps(found))
