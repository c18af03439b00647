"""The schemas of `manifest.json` and `checks.json`. A change to them, or to a type in them, needs a new format."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import kilnrt
from kilnrt.core import limits
from kilnrt.core.device import DeviceRecord
from kilnrt.core.errors import FileError
from kilnrt.core.signature import Signature
from kilnrt.core.structure import Structure
from kilnrt.core.synthetic import Fill

FORMAT_VERSION = 1
MANIFEST, GRAPH, CHECKS = "manifest.json", "graph.json", "checks.json"
WEIGHTS, STATE, ANSWERS = "weights.safetensors", "state.safetensors", "checks.safetensors"

_TENSORRTS = ("tensorrt", "tensorrt_rtx")


@dataclass(frozen=True)
class SavedStep:
    """Reads and writes numbered slots. `settings` and `members` name its files, which are the back end's own."""

    backend: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    capturable: bool
    settings: str
    members: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    format: int
    versions: dict[str, str]
    device: DeviceRecord
    signature: Signature
    options: dict[str, Any]
    steps: tuple[SavedStep, ...]
    outputs: tuple[int, ...]
    report: dict[str, Any]

    @property
    def has_engines(self) -> bool:
        return any(step.backend == "tensorrt" for step in self.steps)

    @property
    def is_unverified(self) -> bool:
        """Whether its engines were built with no GPU, and so have never run."""
        return self.has_engines and self.device.type == "cpu"

    def mismatch(self, here: DeviceRecord) -> str | None:
        """Why the steps cannot serve on this device with the installed libraries."""
        if self.is_unverified:
            if here.type != "gpu":
                return "its engines need a GPU"
        elif not self.device.same_kind(here):
            return f"it was built on {self.device}"
        installed = installed_versions()
        for name in _TENSORRTS * self.has_engines:
            if self.versions.get(name, installed.get(name)) != installed.get(name):
                return f"it was built with {name} {self.versions[name]}"
        return None

    def require_limits(self, subject: object) -> None:
        signature = self.signature
        limits.DIMS.require(len(signature.dims), subject, FileError)
        for spec in signature.inputs + signature.state:
            limits.RANK.require(len(spec.shape), subject, FileError)
        for structure in (signature.result, *signature.arguments.values(), *signature.defaults.values()):
            limits.STRUCTURE_DEPTH.require(_depth(structure), subject, FileError)


@dataclass(frozen=True)
class StoredCheck:
    """For each result: its shape, the distance between the elements that are kept, and the error that it had."""

    sizes: tuple[int, ...]
    seed: int
    shapes: tuple[tuple[int, ...], ...]
    strides: tuple[int, ...]
    errors: tuple[float, ...]


@dataclass(frozen=True)
class StoredChecks:
    reference: str
    precision: str
    fills: tuple[Fill, ...]
    exact: tuple[bool, ...]
    draws_random: bool
    checks: tuple[StoredCheck, ...]


def installed_versions() -> dict[str, str]:
    versions = {"kilnrt": kilnrt.__version__}
    for package in ("torch", *_TENSORRTS):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions


def _depth(structure: Structure) -> int:
    return max((1 + _depth(child) for child in structure.children), default=0)
