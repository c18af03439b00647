"""From a schedule and a choice of tiles to a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.fx import Node

from kilnrt.backends.fused.fusion import schedule
from kilnrt.backends.fused.kernels import attention, mean, pointwise, product_tiles, search
from kilnrt.backends.fused.kernels.persistent import Persistent
from kilnrt.backends.fused.kernels.preloading import Preloading
from kilnrt.backends.fused.kernels.product import Generator
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import Kernel, is_hopper_or_later
from kilnrt.backends.fused.support import NORMS
from kilnrt.backends.fused.tasks import Buffer, Schedule, Task
from kilnrt.ir.nodes import ancestors, dtype_name, is_computed, value
from kilnrt.ir.outline import outline
from kilnrt.ir.region import Region
from kilnrt.runtime.arrays import ALIGNMENT
from kilnrt.runtime.engine import Binding
from kilnrt.runtime.kernels import KernelLayout, Launch

_MAX_TIMED = 512
_MAX_PREFETCH_BYTES = 12 << 20  # More would push the activations out of L2.


def _product(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    template = Persistent if tile.teams else Preloading if tile.preloads else Generator
    return template(schedule, task, tile, gpu).kernel()


_TEMPLATES: dict[str, tuple[Callable[..., list[Tile]], Callable[..., Kernel]]] = {
    "product": (product_tiles.candidates, _product),
    "attention": (attention.candidates, attention.generate),
    "mean": (mean.candidates, mean.generate),
    "any": (search.candidates, search.generate),
    "pointwise": (pointwise.candidates, pointwise.generate),
}


@dataclass(eq=False)
class Family:
    """Tasks that have the same code, and so are compiled and tuned once. `kernels` are those of the first."""

    tasks: list[Task]
    tiles: list[Tile]
    kernels: dict[Tile, Kernel] = field(default_factory=dict)


class Lowering:
    def __init__(self, region: Region, gpu: Gpu) -> None:
        self.region, self.gpu, self.schedule = region, gpu, schedule(region)
        self._members: list[tuple[Family, dict[Buffer, Buffer]]] = []
        self._offsets: dict[Buffer, int] = {}
        self._ahead: list[tuple[int, int]] = []
        families: dict[Kernel, Family] = {}
        for task in self.schedule.tasks:
            tiles = _TEMPLATES[task.kind][0](self.schedule, task, gpu)
            kernel = self._generate(task, tiles[0])
            family = families.setdefault(kernel.identity, Family([], tiles, {tiles[0]: kernel}))
            family.tasks.append(task)
            self._members.append(
                (family, dict(zip(family.kernels[family.tiles[0]].buffers, kernel.buffers, strict=True)))
            )
        self.families = list(families.values())
        self._firsts = {family: number for number, (family, _) in reversed(list(enumerate(self._members)))}
        self._outline, self._ops = outline(region), list(map(self._computed_by, self.schedule.tasks))

    def kernel(self, family: Family, tile: Tile) -> Kernel:
        if tile not in family.kernels:
            family.kernels[tile] = self._generate(family.tasks[0], tile)
        return family.kernels[tile]

    def surroundings(self, family: Family) -> slice:
        """The launches to time a family in: all of them, unless the region is very long."""
        start = max(min(self._firsts[family] - _MAX_TIMED // 2, len(self._members) - _MAX_TIMED), 0)
        return slice(start, start + _MAX_TIMED)

    def assemble(self, tiles: Mapping[Family, Tile], part: slice = slice(None)) -> KernelLayout:
        """The layout, whose binaries are the families' in order."""
        region, graph = self.region, self.region.graph
        members, fetched, computed = self._members[part], self._ahead[part], self._ops[part]
        kernels = [self.kernel(family, tiles[family]) for family, _ in members]
        used = [[own.get(b, b) for b in kernel.buffers] for kernel, (_, own) in zip(kernels, members, strict=True)]
        borders = [self.schedule.stored[node].buffer for node in (*region.inputs, *region.outputs)]
        everything = dict.fromkeys([*borders, *self._offsets, *(buffer for buffers in used for buffer in buffers)])
        numbers = {buffer: number for number, buffer in enumerate(everything)}
        positions = {family: number for number, family in enumerate(self.families)}
        return KernelLayout(
            dims=tuple(graph.dims),
            outputs=tuple(Binding("", dtype_name(value(node).dtype), graph.shape(node)) for node in region.outputs),
            constants=tuple(self._offsets.values()),
            temporaries=tuple(
                ("*", b.count, b.dtype.itemsize) for b in list(numbers)[len(borders) + len(self._offsets) :]
            ),
            launches=tuple(
                Launch(positions[f], tuple(map(numbers.__getitem__, own)), ahead, k.sizes, k.matrices, k.blocks, ops)
                for (f, _), k, own, ahead, ops in zip(members, kernels, used, fetched, computed, strict=True)
            ),
            overlap=is_hopper_or_later(self.gpu.capability),
            outline=self._outline,
        )

    def pack_constants(self, device: torch.device) -> torch.Tensor:
        """All constants as one run of bytes, those of products in the order of their use.

        So one prefetch covers all that the next product reads. Call this before `assemble`.
        """
        parts: list[torch.Tensor] = []
        end = 0

        def append(buffers: Iterable[Buffer]) -> tuple[int, int]:
            nonlocal end
            start = end
            for buffer in buffers:
                if buffer.make and buffer not in self._offsets:
                    with self.schedule.packing as packing:
                        packing.add_slot(str(end), data := buffer.make().to(device, buffer.dtype))
                    data = data.reshape(-1).contiguous().view(torch.uint8)
                    parts.append(F.pad(data, (0, -len(data) % ALIGNMENT)))
                    self._offsets[buffer], end = end, end + len(parts[-1])
            return start, min(end - start, _MAX_PREFETCH_BYTES)

        append([self.schedule.counters])
        self._ahead, previous = [(0, 0)] * len(self._members), 0
        for number, (task, (_, own)) in enumerate(zip(self.schedule.tasks, self._members, strict=True)):
            if task.kind == "product":
                self._ahead[previous], previous = append(own.values()), number
        append(buffer for _, own in self._members for buffer in own.values())
        return torch.cat(parts)

    def _computed_by(self, task: Task) -> tuple[str, ...]:
        """A kernel that only sums a stored value's rows does so for the norms that read it."""

        def is_read(node: Node) -> bool:
            return node in self.schedule.stored and not (node is task.root and task.stores)

        nodes = [node for node in ancestors([task.root], stop=is_read) if is_computed(node) and not is_read(node)]
        norms = [user for user in task.root.users if user.target in NORMS and not task.stores]
        return tuple(node.name for node in (*nodes, *norms))

    def _generate(self, task: Task, tile: Tile) -> Kernel:
        return _TEMPLATES[task.kind][1](self.schedule, task, tile, self.gpu)
