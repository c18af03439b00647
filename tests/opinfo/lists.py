"""The operators that must reach TensorRT, and what passes to and from the workers. None of it needs torch."""

from dataclasses import dataclass
from pathlib import Path

# Each variant takes the first of its types that an operator has.
VARIANTS = {
    "float32": ["float32"],
    "float16": ["float16"],
    "bfloat16": ["bfloat16"],
    "int64": ["int64"],
    "int32": ["int32"],
    "bool": ["bool"],
    "dynamic": ["float32", "int64"],
    "extremes": ["float32"],
    "extremes16": ["float16"],
    "wide": ["int64"],
}
HARD_VARIANTS = ("extremes", "extremes16", "wide")


@dataclass(frozen=True)
class Request:
    """The samples from `start` to `stop` in an operator's seeded order."""

    operator: str
    flags: frozenset
    variant: str
    start: int
    stop: int


@dataclass(frozen=True)
class Outcome:
    """`kind` is matched, built (with no GPU), folded, untraced (by torch.export), refused, failed or wrong."""

    operator: str
    variant: str
    sample: str
    kind: str
    detail: str = ""
    family: str = ""  # The operator's name without OpInfo's variant.


def listed(files="*.txt"):
    """Each operator in `operators/*.txt`, with the flags of the `[heading]` above it."""
    found = {}
    for path in sorted(Path(__file__).with_name("operators").glob(files)):
        flags = frozenset()
        for line in path.read_text().splitlines():
            line = line.partition("#")[0].strip()
            if line.startswith("["):
                flags = frozenset(line.strip("[]").split())
            else:
                found |= dict.fromkeys(line.split(), flags)
    return found
