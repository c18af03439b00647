"""Who hears of a call's progress."""

from __future__ import annotations

from collections.abc import Iterable

from kilnrt.core.errors import KilnError
from kilnrt.core.events import Events, Listener
from kilnrt.reports.bars import Bars, has_audience
from kilnrt.reports.training_bars import TrainingBars

Listeners = Listener | Iterable[Listener] | None


def events_for(on_event: Listeners, progress: bool | None) -> Events:
    listeners = [] if on_event is None else list(on_event) if isinstance(on_event, Iterable) else [on_event]
    if not all(map(callable, listeners)):
        raise KilnError(f"on_event takes a function or a list of them, not {on_event!r}.")
    shown = has_audience() if progress is None else progress
    return Events([*listeners, Bars(), TrainingBars()] if shown else listeners)
