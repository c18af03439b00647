"""What a back end is, and what it is given."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import Node

from kilnrt.backends.torch_arrays import TorchArrays
from kilnrt.core.device import Device
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.region import Region
from kilnrt.runtime.program import Step

# A key in a node's metadata: it must not be computed in TF32, whatever torch's settings allow.
NO_TF32 = "no_tf32"


class Target:
    """Where plans are built. Regions keep in `shared` what they need only once, such as a weight.

    `steps` lets a plan take over a region that another has built. Tuning stops at `deadline`, by `time.perf_counter`.
    """

    def __init__(self, device: Device, options: Options, events: Events, deadline: float = math.inf) -> None:
        self.device, self.options, self.events, self.deadline = device, options, events, deadline
        self.arrays = TorchArrays(device.to_torch())
        self.shared: dict[Any, Any] = {}
        self.steps: WeakValueDictionary[Any, Step] = WeakValueDictionary()


@dataclass(frozen=True)
class Saved:
    """What `Step.saved` gave, read back from a file. `weight` fetches one by name, on the host."""

    settings: dict[str, Any]
    buffers: dict[str, bytes]
    weight: Callable[[str], torch.Tensor]


class Backend(ABC):
    def prepare(self, graph: Graph) -> None:  # noqa: B027
        """Rewrite the plan's own copy of the graph into forms that suit this back end."""

    @abstractmethod
    def refusal(self, graph: Graph, node: Node) -> str | None:
        """Why the back end cannot run a node, or `None` if it can."""

    @abstractmethod
    def build(self, region: Region, target: Target) -> Step: ...

    @abstractmethod
    def restore(self, saved: Saved, target: Target) -> Step: ...
