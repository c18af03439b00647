"""The events of training and of calibration. Samples are counted over all processes, and epochs from 1."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingStarted:
    """`done` counts the epochs that a checkpoint holds."""

    epochs: int
    done: int


@dataclass(frozen=True)
class EpochStarted:
    """Here and below, `samples` is `None` where the data does not tell its size."""

    epoch: int
    samples: int | None


@dataclass(frozen=True)
class TestStarted:
    samples: int | None


@dataclass(frozen=True)
class CalibrationStarted:
    name: str
    samples: int | None


@dataclass(frozen=True)
class BatchFinished:
    """The samples so far in this epoch, test or calibration, and the means over them."""

    samples: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class CalibrationFinished:
    """Sent however it ends."""


@dataclass(frozen=True)
class TestFinished:
    metrics: dict[str, float]


@dataclass(frozen=True)
class EpochFinished:
    """Follows the epoch's test, and has its metrics too."""

    epoch: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class TrainingStopped:
    """Before the last epoch's end: for lack of progress, on an exception or on Ctrl-C."""

    reason: str


@dataclass(frozen=True)
class TrainingFinished:
    """Sent however it ends."""

    seconds: float


TrainingEvent = (
    TrainingStarted | EpochStarted | TestStarted | CalibrationStarted | BatchFinished | CalibrationFinished
    | TestFinished | EpochFinished | TrainingStopped | TrainingFinished
)  # fmt: skip
