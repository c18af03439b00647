"""How the scales of a quantised model are found."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from kilnrt.core.errors import KilnError

FORMATS = ("int8", "fp8")
AUTO = "auto"
CALIBRATED = (*FORMATS, AUTO)
METHODS = ("max", "percentile", "mse", "entropy")


@dataclass(frozen=True)
class Calibration:
    """`method` chooses where activations saturate. `smoothing` is the share of an outlier that moves into the weights.

    `centring` takes each channel's mean out of a linear layer's input, and adds its product to the bias.
    Up to `batches` are read. `save` writes the scales to a file, and `load` takes them from one instead of from data.
    """

    method: str = "max"
    percentile: float = 99.99
    smoothing: float = 0.5
    batches: int = 512
    save: str | os.PathLike[str] | None = None
    load: str | os.PathLike[str] | None = None
    centring: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "method", str(self.method).strip().lower())
        if self.method not in METHODS:
            raise KilnError(f"The calibration method is one of {', '.join(METHODS)}, not {self.method!r}.")
        for name, low, high in (("percentile", 50, 100), ("smoothing", 0, 1)):
            if not isinstance(number := getattr(self, name), int | float) or not low <= number <= high:
                raise KilnError(f"{name} is a number from {low} to {high}, not {number!r}.")
        if type(self.batches) is not int or self.batches < 1:
            raise KilnError(f"batches is a whole number from 1 up, not {self.batches!r}.")
        if not isinstance(self.centring, bool):
            raise KilnError(f"centring is True or False, not {self.centring!r}.")
        for name in ("save", "load"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise KilnError(f"{name} takes the path of a file, not {getattr(self, name)!r}.")

    @classmethod
    def parse(cls, given: Calibration | str | None, precision: str) -> Calibration:
        """A string names the method."""
        settings = given if isinstance(given, Calibration) else cls() if given is None else cls(given)
        if settings.method == "entropy" and precision not in ("int8", AUTO):
            raise KilnError('"entropy" needs steps of equal size, so it is for int8. Use "max" or "mse".')
        return settings

    def for_format(self, format: str) -> Calibration:
        """Under "auto", "entropy" is for the INT8 layers alone."""
        return replace(self, method="max") if self.method == "entropy" and format != "int8" else self
