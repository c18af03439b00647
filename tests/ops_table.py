"""Writes the tables of docs/ops.md from the registries: `python tests/ops_table.py`."""

import textwrap
from collections import defaultdict
from pathlib import Path

from opinfo.lists import listed

from kilnrt.backends.tensorrt.registry import CONVERTERS
from kilnrt.passes.decompositions import DECOMPOSITIONS

PAGE = Path(__file__).parents[1] / "docs/ops.md"
_MARK = "<!-- The rest is written by tests/ops_table.py. -->\n"


def _table(title, pairs, package):
    rows = defaultdict(set)
    for op, function in pairs:
        home, _, module = (getattr(getattr(function, "func", function), "__module__", None) or "").rpartition(".")
        name = ".".join(str(op).split(".")[:2]).removeprefix("aten.")
        if home == package and not name.startswith("prims."):
            rows[module].add(name)
    lines = [
        f"| `{module}.py` | {', '.join(f'`{name}`' for name in sorted(rows[module]))} |" for module in sorted(rows)
    ]
    return f"\n### {title}\n\n| File | Ops |\n|---|---|\n" + "\n".join(lines) + "\n"


def current_page():
    converters = [(op, entry.convert) for op, entries in CONVERTERS.items() for entry in entries]
    tested = sorted({name.replace("nn.functional.", "F.") for name in listed()}, key=lambda name: (name.lower(), name))
    return (
        PAGE.read_text().partition(_MARK)[0]
        + _MARK
        + _table("ATen ops with a converter", converters, "kilnrt.backends.tensorrt.converters")
        + _table("ATen ops with a decomposition of ours", DECOMPOSITIONS.items(), "kilnrt.passes.decompositions")
        + "\n### Functions that the OpInfo tests cover\n\nThese include the ones that torch decomposes.\n\n"
        + f"```text\n{textwrap.fill(' '.join(tested), 120, break_on_hyphens=False)}\n```\n"
    )


if __name__ == "__main__":
    PAGE.write_text(current_page())
