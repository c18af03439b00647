"""Progress, as events sent to the listeners that a call was given."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kilnrt.core.training import TrainingEvent

log = logging.getLogger("kilnrt")


@dataclass(frozen=True)
class PhaseStarted:
    """`name` is unique among open phases. `total` counts steps, where they are known."""

    name: str
    parent: str | None
    total: int | None


@dataclass(frozen=True)
class PhaseAdvanced:
    name: str
    done: int


@dataclass(frozen=True)
class PhaseFinished:
    """Phases can finish in any order, a parent before its child included."""

    name: str
    seconds: float


@dataclass(frozen=True)
class PlanDropped:
    plan: str
    reason: str


@dataclass(frozen=True)
class PlanRepaired:
    """A dropped plan was changed at `origin`, and is tried again."""

    plan: str
    origin: str
    remedy: str


@dataclass(frozen=True)
class PlanChosen:
    plan: str
    latency_ms: float | None


Event = PhaseStarted | PhaseAdvanced | PhaseFinished | PlanDropped | PlanRepaired | PlanChosen | TrainingEvent
Listener = Callable[[Event], object]


class Events:
    """Sends events one at a time, from any thread."""

    def __init__(self, listeners: Iterable[Listener] = ()) -> None:
        self._listeners = list(listeners)
        self._lock = threading.RLock()
        self._stages: list[str] = []
        self.stage_seconds: dict[str, float] = {}

    @property
    def current_stage(self) -> str | None:
        return self._stages[-1] if self._stages else None

    def send(self, event: Event) -> None:
        with self._lock:
            for listener in self._listeners:
                try:
                    listener(event)
                except Exception:
                    log.warning("The listener %r failed on %r.", listener, event, exc_info=True)

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """One of kilnrt's own phases. Yields a function that takes the number of steps done."""
        self.send(PhaseStarted(name, self.current_stage, total))
        self._stages.append(name)
        start = time.perf_counter()
        try:
            yield lambda done: self.send(PhaseAdvanced(name, done))
        finally:
            self._stages.pop()
            seconds = time.perf_counter() - start
            if not self._stages:
                self.stage_seconds[name] = self.stage_seconds.get(name, 0.0) + seconds
            self.send(PhaseFinished(name, seconds))
