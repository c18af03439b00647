"""python -m opinfo [--device cuda] [--jobs N] [--rounds N] [OPERATOR ...], with tests/ on the path."""

import argparse
import dataclasses
import fnmatch
import itertools
import json
import math
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from opinfo.lists import HARD_VARIANTS, VARIANTS, Request, listed
from opinfo.workers import check_all

_USUAL_VARIANTS = ["float32", "int64", "float16", "bool", "dynamic", "extremes", "wide"]
_PACK_SAMPLES = 32


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m opinfo")
    parser.add_argument(
        "operators", nargs="*", help="names, patterns of listed names, or a list's file name; default: all listed"
    )
    parser.add_argument("--device", default="cpu", help="cpu builds the engines, and cuda runs them too")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1, help="each takes one more sample of every variant")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=_USUAL_VARIANTS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop then, and report what was done")
    parser.add_argument("--refusals", action="store_true", help="list each refused sample")
    parser.add_argument("--log", type=Path, help="a file for every outcome, as JSON lines")
    return parser.parse_args(arguments)


def chosen_operators(patterns):
    """A name that matches no listed one is taken as it is."""
    flags = listed()
    names = [name for p in patterns or "*" for name in (listed(p) or fnmatch.filter(flags, p) or [p])]
    return {name: flags.get(name, frozenset()) for name in names}


def packs(operators, variants, rounds):
    """The samples that say the most come first. TF32 is a setting of a whole engine, so its users are packed apart."""
    for turn, variant, tf32 in itertools.product(range(rounds), variants, (False, True)):
        requests = [
            Request(name, flags, variant, turn, turn + 1)
            for name, flags in operators.items()
            if ("tf32" in flags) == tf32 and ("extremes" in flags or variant not in HARD_VARIANTS)
        ]
        count = math.ceil(len(requests) / _PACK_SAMPLES)
        yield from (requests[start::count] for start in range(count))  # Dealt out, since neighbours cost alike.


def summarise(operators, outcomes):
    """Prints the count, and returns whether all is well."""
    kinds = defaultdict(Counter)
    for outcome in outcomes:
        kinds[outcome.operator][outcome.kind] += 1
    good = "matched" if any(outcome.kind in ("matched", "wrong") for outcome in outcomes) else "built"
    faulty = {name for name in operators if kinds[name]["wrong"] or kinds[name]["failed"]}
    passed = {name for name in operators if kinds[name][good]} - faulty
    untraced = {name for name in operators if set(+kinds[name]) == {"untraced"}}
    absent = operators.keys() - passed - faulty - untraced
    groups = {
        "Wrong or failed": faulty,
        "No sample reached an engine": absent,
        "This torch lacks or cannot export": untraced,
    }
    for label, names in groups.items():
        if names:
            print(f"{label} ({len(names)}): {' '.join(sorted(names))}")
    for variant in dict.fromkeys(outcome.variant for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.variant == variant]
        count = len({outcome.operator for outcome in own if outcome.kind == good} & passed)
        samples = ", ".join(f"{number} {kind}" for kind, number in Counter(o.kind for o in own).most_common())
        print(f"{variant:10} {count:3} operators; samples: {samples}")
    distinct = len({outcome.family for outcome in outcomes if outcome.operator in passed} - {""})
    verb = "built wholly in TensorRT" + (" and matched" if good == "matched" else "")
    print(f"{distinct} operators {verb} ({len(passed)} OpInfo entries, counting variants)", flush=True)
    return not faulty and not absent


def main(arguments=None, **settings):
    given, started = parse(arguments), time.monotonic()
    operators, outcomes, seconds = chosen_operators(given.operators), [], Counter()
    work = packs(operators, given.variants, given.rounds)
    for found, spent in check_all(work, given.device, given.jobs, started + given.seconds, **settings):
        outcomes += found
        seconds += spent
        for o in found:
            if o.kind in ("wrong", "failed") or (given.refusals and o.kind in ("refused", "untraced")):
                print(f"{o.kind.upper()} {o.operator} {o.variant} {o.sample}: {o.detail}", flush=True)
        if given.log:
            with given.log.open("a") as log:
                log.writelines(f"{json.dumps(dataclasses.asdict(outcome))}\n" for outcome in found)
    stages = ", ".join(f"{stage} {spent:.0f}" for stage, spent in seconds.items())
    print(f"{time.monotonic() - started:.0f} s; CPU seconds in the workers: {stages}")
    if late := time.monotonic() > started + given.seconds:
        print("The time ran out before every sample was checked.")
    return 0 if summarise(operators, outcomes) and not late else 1


if __name__ == "__main__":
    sys.exit(main())
