"""The operators that must reach TensorRT."""

from pathlib import Path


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
