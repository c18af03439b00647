"""Where a model runs."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kilnrt.core.errors import KilnError

if TYPE_CHECKING:
    import torch

DeviceType = Literal["cpu", "gpu", "dla"]


@dataclass(frozen=True)
class DeviceRecord:
    """The hardware that a program was built on, as a `.kiln` file stores it."""

    type: DeviceType
    id: int | None
    name: str
    compute_capability: tuple[int, int] | None

    def same_kind(self, other: DeviceRecord) -> bool:
        """Whether a plan timed on one holds on the other. The id plays no part in that."""
        mine = (self.type, self.name, self.compute_capability)
        return mine == (other.type, other.name, other.compute_capability)

    def __str__(self) -> str:
        if self.compute_capability is None:
            return self.name
        major, minor = self.compute_capability
        return f"{self.type}:{self.id} ({self.name}, compute capability {major}.{minor})"


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """A GPU, a DLA core or the CPU: `Device("gpu:1")`, `Device(torch_device)`, `Device(dla_core=0)`."""

    type: DeviceType
    gpu_id: int | None
    dla_core: int | None
    allow_gpu_fallback: bool

    def __init__(
        self,
        spec: str | int | Device | torch.device | None = None,
        *,
        gpu_id: int | None = None,
        dla_core: int | None = None,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if (spec is None) == (gpu_id is None and dla_core is None):
            raise KilnError('Give Device either a name such as "gpu:0", or gpu_id= or dla_core=.')
        if isinstance(spec, Device):
            allow_gpu_fallback |= spec.allow_gpu_fallback
        if spec is not None:
            gpu_id, dla_core = _parse(str(spec))
        for name, number in (("gpu_id", gpu_id), ("dla_core", dla_core)):
            if number is not None and (type(number) is not int or number < 0):
                raise KilnError(f"{name} must be a whole number from 0 up, not {number!r}.")
        if dla_core is not None and gpu_id not in (None, 0):
            raise KilnError(f"GPU 0 hosts the DLA cores, so gpu_id={gpu_id} cannot go with dla_core.")
        kind = "dla" if dla_core is not None else "cpu" if gpu_id is None else "gpu"
        vars(self).update(
            type=kind, gpu_id=0 if kind == "dla" else gpu_id, dla_core=dla_core, allow_gpu_fallback=allow_gpu_fallback
        )

    @classmethod
    def current(cls) -> Device:
        """The current GPU, or the CPU on a machine without one."""
        from kilnrt.core import cuda

        # torch.cuda.set_device() can leave the driver's context for later, so torch is asked first.
        if torch_module := sys.modules.get("torch"):
            usable = torch_module.cuda.is_available()
            return cls(gpu_id=torch_module.cuda.current_device()) if usable else cls("cpu")
        return cls(gpu_id=cuda.current_gpu()) if cuda.gpu_count() else cls("cpu")

    @classmethod
    def from_torch(cls, device: torch.device) -> Device:
        return cls(device)

    def to_torch(self) -> torch.device:
        """The device that holds the tensors, which for a DLA core is its host GPU."""
        from importlib import import_module

        return import_module("torch").device("cpu" if self.gpu_id is None else f"cuda:{self.gpu_id}")

    def record(self) -> DeviceRecord:
        """Describe the hardware behind this device. Raises if the GPU is not there."""
        from kilnrt.core import cuda

        if self.gpu_id is None:
            return DeviceRecord("cpu", None, "CPU", None)
        if self.gpu_id >= cuda.gpu_count():
            raise KilnError(
                f"Device {self} is not there: this machine has {cuda.gpu_count()} GPU(s). "
                "Run `kilnrt doctor` to see what can be used."
            )
        number = self.gpu_id if self.dla_core is None else self.dla_core
        return DeviceRecord(self.type, number, cuda.gpu_name(self.gpu_id), cuda.compute_capability(self.gpu_id))

    def __str__(self) -> str:
        return {"cpu": "cpu", "gpu": f"gpu:{self.gpu_id}", "dla": f"dla:{self.dla_core}"}[self.type]

    def __repr__(self) -> str:
        return f"Device('{self}'{', allow_gpu_fallback=True' if self.allow_gpu_fallback else ''})"


def _parse(text: str) -> tuple[int | None, int | None]:
    """The GPU id and the DLA core that a name stands for."""
    text = f"gpu:{text}" if text.isdecimal() else text  # As torch and trtexec take a number.
    match = re.fullmatch(r"\s*(cpu|gpu|cuda|dla)\s*(?::\s*(\d+)\s*)?", text.lower())
    if not match:
        raise KilnError(f'{text!r} is not a device. Use "gpu:0", "cuda:0", "dla:0" or "cpu".')
    kind, number = match.groups()
    if kind == "cpu":
        return None, None
    if kind == "dla":
        return 0, int(number or 0)
    return (int(number) if number else Device.current().gpu_id or 0), None
