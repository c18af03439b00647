"""The loop behind `qat.fit`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kilnrt.core import training as sent
from kilnrt.core.errors import FileError, InputError, KilnError, summary
from kilnrt.core.events import Events
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import user_path
from kilnrt.ir.tensors import is_array, to_tensor
from kilnrt.quant.processes import Processes

Forward = Callable[[nn.Module, Any], Any]
Measure = Callable[[Any, Any], Any]


@dataclass
class Progress:
    """With the model and the optimiser, all that a run needs to go on. `best` are the weights that scored `score`."""

    seed: int
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Tensor] | None = None
    score: float = -math.inf
    best_epoch: int = 0


@dataclass
class Trainer:
    """`objective` takes the outputs and the batch, as `metric` does."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    forward: Forward
    objective: Measure
    metric: Measure | None
    events: Events
    sharded: bool | None

    def __post_init__(self) -> None:
        self._device = device_of(self.model)
        self._processes = Processes(self._device, self.sharded)

    def fit(
        self,
        data: Iterable[Any],
        validation: Iterable[Any] | None,
        epochs: int,
        patience: int | None,
        checkpoint: str | os.PathLike[str] | None,
    ) -> list[dict[str, float]]:
        progress, started = self._resume(checkpoint), time.perf_counter()
        wrapped = self._processes.wrapped(self.model)
        self.events.send(sent.TrainingStarted(epochs, min(len(progress.history), epochs)))
        try:
            if validation is not None and not progress.history:
                with self._seeded(progress.seed):
                    self._test(validation, progress, 0)  # Training has to beat the calibration.
            for epoch in range(len(progress.history) + 1, epochs + 1):
                if patience is not None and epoch - progress.best_epoch > patience:
                    best = f"epoch {progress.best_epoch}" if progress.best_epoch else "the start"
                    self.events.send(sent.TrainingStopped(f"validation has not improved since {best}"))
                    break
                with self._seeded(progress.seed + epoch):
                    metrics = self._train(wrapped, data, epoch)
                with self._seeded(progress.seed):
                    metrics |= {} if validation is None else self._test(validation, progress, epoch)
                progress.history.append(metrics)
                self._save(checkpoint, progress)
                self.events.send(sent.EpochFinished(epoch, metrics))
        except BaseException as error:
            self.events.send(sent.TrainingStopped("Ctrl-C" if isinstance(error, KeyboardInterrupt) else summary(error)))
            raise
        finally:
            self.events.send(sent.TrainingFinished(time.perf_counter() - started))
        if progress.best is not None:
            self.model.load_state_dict(progress.best)
        self.model.eval()
        return progress.history

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """All processes shuffle alike, and a resumed run as an unbroken one does."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield

    def _train(self, wrapped: nn.Module, data: Iterable[Any], epoch: int) -> dict[str, float]:
        def step(batch: Any, share: float) -> list[Any]:
            if batch is None:
                raise InputError(f"There are fewer batches than the {self._processes.count} processes.")
            batch = moved(batch, self._device)
            loss = self.objective(self.forward(wrapped, batch), batch)
            self.optimizer.zero_grad()
            (loss * share * self._processes.count).backward()  # DDP takes the mean, as if all batches were as large.
            if not math.isfinite(self._processes.sums(loss.item())[0]):
                raise KilnError(f"The loss is not finite in epoch {epoch}. Lower the learning rate, or check the data.")
            self.optimizer.step()
            return [loss.item()]

        batches, samples = self._processes.share(data, epoch)
        self.events.send(sent.EpochStarted(epoch, samples))
        wrapped.train()
        with torch.enable_grad():
            metrics = self._means(batches, step, ["loss"])
        self._processes.align_buffers(self.model)
        return metrics

    def _test(self, data: Iterable[Any], progress: Progress, epoch: int) -> dict[str, float]:
        measures = {"validation_loss": self.objective} | ({"metric": self.metric} if self.metric else {})

        def step(batch: Any, share: float) -> list[Any]:
            if not share:
                return [0.0] * len(measures)
            outputs = self.forward(self.model, batch := moved(batch, self._device))
            return [measure(outputs, batch) for measure in measures.values()]

        batches, samples = self._processes.share(data, 0)
        self.events.send(sent.TestStarted(samples))
        self.model.eval()
        with torch.no_grad():
            metrics = self._means(batches, step, list(measures))
        self.events.send(sent.TestFinished(metrics))
        if (score := metrics.get("metric", -metrics["validation_loss"])) > progress.score:
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
            progress.best, progress.score, progress.best_epoch = weights, score, epoch
        return metrics

    def _means(
        self, batches: Iterable[Any], step: Callable[[Any, float], list[Any]], names: list[str]
    ) -> dict[str, float]:
        """`step` is given a batch, and its share of the samples that all processes have in this step."""
        seen, means = 0, dict.fromkeys(names, 0.0)
        for batch, own, total in self._processes.in_step(batches):
            sums = self._processes.sums(*(float(number) * own for number in step(batch, own / total)))
            means = {name: (means[name] * seen + more) / (seen + total) for name, more in zip(names, sums, strict=True)}
            self.events.send(sent.BatchFinished(seen := seen + total, means))
        if not seen:
            raise InputError("The data yields no batches. An iterator that has been read once is empty.")
        return dict(means)

    def _save(self, path: str | os.PathLike[str] | None, progress: Progress) -> None:
        if path is not None and self._processes.rank == 0:
            with atomic_write(path) as file:
                states = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
                torch.save(states | {"progress": vars(progress)}, file)

    def _resume(self, path: str | os.PathLike[str] | None) -> Progress:
        """Rank 0 alone reads the file, since the others may be on another machine."""
        exists = path is not None and self._processes.rank == 0 and user_path(path).exists()
        try:
            saved = torch.load(user_path(path), "cpu", weights_only=True) if exists else None
            if (saved := self._processes.firsts(saved)) is None:
                return Progress(self._processes.firsts(int(torch.randint(1 << 62, ()))))
            progress = Progress(**saved["progress"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.model.load_state_dict(saved["model"])
        except Exception as error:
            raise FileError(f"{path} is no checkpoint of this model and optimizer: {summary(error)}") from error
        return progress


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def moved(batch: Any, device: torch.device) -> Any:
    if is_array(batch):
        return to_tensor(batch, "batch").to(device)
    if isinstance(batch, Mapping):
        return {key: moved(item, device) for key, item in batch.items()}
    if isinstance(batch, tuple | list):
        items = [moved(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
