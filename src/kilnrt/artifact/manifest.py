"""The schema of `manifest.json`. A change to it, or to a type that it holds, needs a new format version."""

from dataclasses import dataclass
from typing import Any

from kilnrt.core.device import DeviceRecord
from kilnrt.core.signature import Signature

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedStep:
    """Reads and writes numbered slots. `settings` is the back end's own, and `members` names its files."""

    backend: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    capturable: bool
    settings: dict[str, Any]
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
    weight_files: tuple[str, ...]
    report: dict[str, Any]
