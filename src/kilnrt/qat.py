"""Quantisation-aware training. docs/quantization.md describes it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kilnrt.api import Listeners, _events
from kilnrt.core.calibration import FORMATS, Calibration
from kilnrt.core.errors import InputError, KilnError
from kilnrt.core.files import require_writable
from kilnrt.frontends.batches import is_batches
from kilnrt.ir.quantization import RANGES
from kilnrt.quant.learned import LearnedScale, with_learned_scales
from kilnrt.quant.recording import Recording, announced, samples_in
from kilnrt.quant.training import Forward, Measure, Trainer, device_of, moved
from kilnrt.reports.training_bars import TrainingBars

__all__ = ["TrainingBars", "fit", "prepare"]

# A gain is a logarithm, so this moves a scale by up to 1% a step, whatever its size.
_SCALE_RATE = 1e-2


def _without_labels(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**{key: item for key, item in batch.items() if key != "labels"})
    return model(*(batch[:-1] or batch)) if isinstance(batch, tuple | list) else model(batch)


def _cross_entropy(outputs: Any, batch: Any) -> Tensor:
    is_labelled = "labels" in batch if isinstance(batch, Mapping) else isinstance(batch, tuple | list) and batch[1:]
    if not is_labelled:
        raise InputError('The default loss needs labels: last in a tuple, or as "labels" in a dict. Or give loss=.')
    return nn.functional.cross_entropy(_first(outputs), batch["labels" if isinstance(batch, Mapping) else -1])


def prepare(
    model: nn.Module,
    data: Iterable[Any],
    *,
    precision: str = "int8",
    calibration: Calibration | str | None = None,
    bits: int = 8,
    exclude: Iterable[str] | str = (),
    forward: Forward = _without_labels,
    on_event: Listeners = None,
    progress: bool | TrainingBars | None = None,
) -> nn.Module:
    """A trainable copy of `model` that quantises its linear layers and convolutions, with scales calibrated on `data`.

    `exclude` names modules to leave alone. `forward(model, batch)` calls the model; by default, without the labels.
    """
    format = str(precision).strip().lower()
    if format not in FORMATS or bits not in (range(2, 9) if format == "int8" else [8]):
        raise KilnError(f'precision is "int8" with 2 to 8 bits, or "fp8", not {precision!r} with {bits!r} bits.')
    settings = Calibration.parse(calibration, format)
    if settings.save or settings.load:
        raise KilnError("A prepared model keeps its scales in its state dict, so prepare takes no file for them.")
    _require(model, data=data)
    events, recording = _listening(on_event, progress), Recording(settings.batches)
    counts = list(map(samples_in, recording.passing(itertools.islice(data, settings.batches))))
    if not counts:
        raise InputError("data yields no batches. An iterator that has been read once is empty.")

    def run(copy: nn.Module, title: str) -> None:
        for batch in announced(title, ((recording[n], count) for n, count in enumerate(counts)), sum(counts), events):
            forward(copy, moved(batch, device_of(copy)))

    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    return with_learned_scales(model, run, settings, format, RANGES[format][1] >> (8 - int(bits)), patterns)


def fit(
    model: nn.Module,
    data: Iterable[Any],
    *,
    epochs: int,
    validation: Iterable[Any] | None = None,
    loss: Measure = _cross_entropy,
    metric: Measure | None = None,
    forward: Forward = _without_labels,
    teacher: nn.Module | None = None,
    distillation: float = 0.5,
    optimizer: torch.optim.Optimizer | float = 1e-4,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    sharded: bool | None = None,
    on_event: Listeners = None,
    progress: bool | TrainingBars | None = None,
) -> list[dict[str, float]]:
    """Train `model` in place, and return each epoch's metrics. It ends in eval mode, with its best weights.

    `loss` and `metric` take the outputs and the batch, and a higher metric is better. `distillation` is the share of
    the loss that goes to matching `teacher`. `optimizer` may be a learning rate for Adam. An existing `checkpoint`
    is resumed. Under torchrun, `sharded` says that each process was given its own share of the data.
    """
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    _require(model, data=data, validation=() if validation is None else validation)
    for name, number in (("epochs", epochs), ("patience", 1 if patience is None else patience)):
        if type(number) is not int or number < 1:
            raise KilnError(f"{name} is a whole number from 1 up, not {number!r}.")
    if validation is None and (patience or metric):
        raise KilnError("patience= and metric= need validation=.")
    if not isinstance(distillation, int | float) or not 0 <= distillation <= 1:
        raise KilnError(f"distillation is a number from 0 to 1, not {distillation!r}.")
    if teacher is not None and (teacher is model or any(module.training for module in teacher.modules())):
        raise KilnError("The teacher must be another model, in eval mode. Call teacher.eval().")
    if checkpoint is not None:
        require_writable(checkpoint)

    def objective(outputs: Any, batch: Any) -> Any:
        if teacher is None:
            return loss(outputs, batch)
        with torch.no_grad():
            wanted = _first(forward(teacher, moved(batch, device_of(teacher))))
        distance = nn.functional.mse_loss(_first(outputs), wanted.to(_first(outputs)))
        return distance if distillation == 1 else distance * distillation + loss(outputs, batch) * (1 - distillation)

    optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else _adam(model, optimizer)
    trainer = Trainer(model, optimizer, forward, objective, metric, _listening(on_event, progress), sharded)
    return trainer.fit(data, validation, epochs, patience, checkpoint)


def _require(model: Any, **datasets: Any) -> None:
    if not isinstance(model, nn.Module):
        raise KilnError(f"Training needs an nn.Module, not a {type(model).__name__}.")
    for name, data in datasets.items():
        if not is_batches(data):
            raise InputError(f"{name} takes batches, such as a DataLoader or a list, not a {type(data).__name__}.")


def _adam(model: nn.Module, rate: Any) -> torch.optim.Optimizer:
    if not isinstance(rate, int | float) or not rate > 0:
        raise KilnError(f"optimizer takes a torch optimizer or a learning rate above 0, not {rate!r}.")
    gains = dict.fromkeys(module.gain for module in model.modules() if isinstance(module, LearnedScale))
    weights = [parameter for parameter in model.parameters() if parameter not in gains]
    groups: list[dict[str, Any]] = [{"params": weights}, {"params": list(gains), "lr": max(rate, _SCALE_RATE)}]
    return torch.optim.Adam(groups, rate)


def _first(outputs: Any) -> Tensor:
    """The logits, where a model returns several things."""
    if isinstance(outputs, Mapping):
        return outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def _listening(on_event: Listeners, progress: bool | TrainingBars | None) -> Any:
    if not isinstance(progress, TrainingBars):
        return _events(on_event, progress)
    return _events([_events(on_event, False).send, progress], False)
