"""Progress bars for training and calibration, as a listener."""

from __future__ import annotations

import os
import sys
from typing import Any, TextIO

from tqdm.auto import tqdm

from kilnrt.core import training
from kilnrt.reports.text import printable

_COUNTED = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}{postfix}]"
_UNCOUNTED = "{desc} {n_fmt}/? {unit} [{elapsed}{postfix}]"
_NARROW = "{desc} {n_fmt}/{total_fmt}{postfix}"


class TrainingBars:
    """One bar for the run, and one for the epoch, test or calibration under way. Only rank 0 prints.

    With `leave`, a finished epoch's bar stays. The run's bar always does.
    """

    def __init__(self, stream: TextIO | None = None, leave: bool = False, run_bar: bool = True) -> None:
        self._stream, self._leave, self._shows_run = stream, leave, run_bar
        self._run: Any = None
        self._pass: Any = None

    def __call__(self, event: object) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        match event:
            case training.TrainingStarted(epochs, done) if self._shows_run:
                self._run = self._bar("training", epochs, "epochs", initial=done, leave=True)
            case training.EpochStarted(epoch, samples):
                self._start(f"epoch {epoch}", samples)
            case training.TestStarted(samples):
                self._start("test", samples)
            case training.CalibrationStarted(name, samples):
                self._start(name, samples)
            case training.BatchFinished(samples, metrics) if self._pass is not None:
                _advance(self._pass, samples, metrics)
            case training.TestFinished() | training.CalibrationFinished():
                self._end_pass()
            case training.EpochFinished(epoch, metrics):
                self._end_pass()
                if self._run is not None:
                    _advance(self._run, epoch, metrics)
                    self._run.refresh()
            case training.TrainingStopped(reason):
                self._end_run()
                print(f"Training stopped: {printable(reason)}", file=self._stream or sys.stderr, flush=True)
            case training.TrainingFinished():
                self._end_run()

    def _bar(self, name: str, total: int | None, unit: str, **settings: Any) -> Any:
        form = _COUNTED if total else _UNCOUNTED
        return tqdm(
            desc=name, total=total, unit=unit, bar_format=form, file=self._stream, dynamic_ncols=True, **settings
        )

    def _start(self, name: str, samples: int | None) -> None:
        self._end_pass()
        self._pass = self._bar(name, samples, "samples", leave=False)

    def _end_pass(self) -> None:
        if (bar := self._pass) is not None:
            self._pass, line = None, str(bar)
            bar.n = bar.total or bar.n  # In a notebook, a bar that ends early stays on the page, in red.
            bar.close()
            if self._leave:  # tqdm's own `leave` would put it where the run's bar is.
                tqdm.write(line, file=self._stream or sys.stderr)

    def _end_run(self) -> None:
        self._end_pass()
        if self._run is not None:
            self._run.close()
            self._run = None


def _advance(bar: Any, done: int, metrics: dict[str, float]) -> None:
    """tqdm would cut a long line within a number. So the bar makes way for the metrics, and then the first of them."""
    shown, width = [f"{name}={number:.3e}" for name, number in metrics.items()], bar.format_dict["ncols"]
    full = _COUNTED if bar.total else _UNCOUNTED
    for form, start in ((full, 0), *((_NARROW, start) for start in range(len(shown) + 1))):
        bar.bar_format = form
        bar.set_postfix_str(", ".join(shown[start:]), refresh=False)
        if not isinstance(width, int) or len(bar.format_meter(**bar.format_dict | {"ncols": None, "n": done})) <= width:
            break
    bar.update(done - bar.n)
