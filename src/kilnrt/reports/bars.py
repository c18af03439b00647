"""Nested progress bars, as a listener."""

import sys
from typing import Any, TextIO

from tqdm.auto import tqdm

from kilnrt.core.events import Event, PhaseAdvanced, PhaseFinished, PhaseStarted
from kilnrt.reports.text import printable

_COUNTED = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
_UNCOUNTED = "{desc} [{elapsed}]"


def has_audience() -> bool:
    """Bars go to a terminal or a notebook, and stay out of pipes and logs."""
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Bars:
    """One bar for each open phase, indented under its parent."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._open: dict[str, tuple[Any, int]] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case PhaseStarted(name, parent, total):
                self._close(name)
                depth = self._open[parent][1] + 1 if parent in self._open else 0
                bar = tqdm(
                    desc="  " * depth + printable(name),
                    total=total or None,
                    bar_format=_COUNTED if total else _UNCOUNTED,
                    file=self._stream,
                    leave=False,
                    dynamic_ncols=True,
                )
                self._open[name] = bar, depth
            case PhaseAdvanced(name, done) if name in self._open:
                bar = self._open[name][0]
                bar.update(done - bar.n)
            case PhaseFinished(name):
                self._close(name)

    def _close(self, name: str) -> None:
        if name in self._open:
            bar = self._open.pop(name)[0]
            bar.n = bar.total or bar.n  # In a notebook, a bar that ends early stays on the page, in red.
            bar.close()
