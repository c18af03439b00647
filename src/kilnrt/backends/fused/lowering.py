"""From a schedule and a choice of tiles to a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from kilnrt.backends.fused.fusion import schedule
from kilnrt.backends.fused.kernels import attention, mean, pointwise, product, product_tiles
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import Kernel
from kilnrt.backends.fused.tasks import Buffer, Task
from kilnrt.ir.nodes import dtype_name, value
from kilnrt.ir.region import Region
from kilnrt.ir.symbolic import size_range
from kilnrt.runtime.engine import Binding
from kilnrt.runtime.kernels import KernelLayout, Launch

_TEMPLATES: dict[str, tuple[Callable[..., list[Tile]], Callable[..., Kernel]]] = {
    "product": (product_tiles.candidates, product.generate),
    "attention": (attention.candidates, attention.generate),
    "mean": (mean.candidates, mean.generate),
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
        self._constants: dict[Buffer, torch.Tensor] = {}
        families: dict[Kernel, Family] = {}
        for task in self.schedule.tasks:
            tiles = _TEMPLATES[task.kind][0](self.schedule, task, gpu)
            kernel = self._generate(task, tiles[0])
            family = families.setdefault(replace(kernel, buffers=()), Family([], tiles, {tiles[0]: kernel}))
            family.tasks.append(task)
            self._members.append((family, dict(zip(family.kernels[family.tiles[0]].buffers, kernel.buffers, strict=True))))
        self.families = list(families.values())

    def kernel(self, family: Family, tile: Tile) -> Kernel:
        if tile not in family.kernels:
            family.kernels[tile] = self._generate(family.tasks[0], tile)
        return family.kernels[tile]

    def assemble(self, tiles: Mapping[Family, Tile], device: torch.device) -> tuple[KernelLayout, list[torch.Tensor]]:
        """The layout, whose binaries are the families' in order, and the constants that it reads."""
        region, graph = self.region, self.region.graph
        kernels = [self.kernel(family, tiles[family]) for family, _ in self._members]
        used = [[own.get(b, b) for b in kernel.buffers] for kernel, (_, own) in zip(kernels, self._members, strict=True)]
        distinct = dict.fromkeys(buffer for buffers in used for buffer in buffers)
        borders = [self.schedule.stored[node].buffer for node in (*region.inputs, *region.outputs)]
        constants = [buffer for buffer in distinct if buffer.make or buffer.is_counters]
        numbers = {buffer: number for number, buffer in enumerate(dict.fromkeys([*borders, *constants, *distinct]))}
        positions = {family: number for number, family in enumerate(self.families)}
        layout = KernelLayout(
            dims=tuple(graph.dims),
            outputs=tuple(Binding("", dtype_name(value(node).dtype), graph.shape(node)) for node in region.outputs),
            temporaries=tuple(("*", b.count, b.dtype.itemsize) for b in list(numbers)[len(borders) + len(constants) :]),
            launches=tuple(
                Launch(positions[family], tuple(map(numbers.__getitem__, buffers)), kernel.sizes, kernel.matrices, kernel.blocks)
                for (family, _), kernel, buffers in zip(self._members, kernels, used, strict=True)
            ),
            overlap=(self.gpu.capability or 0) >= 90,
        )
        return layout, [self._constant(buffer, device) for buffer in constants]

    def _constant(self, buffer: Buffer, device: torch.device) -> torch.Tensor:
        if buffer not in self._constants:
            made = buffer.make() if buffer.make else torch.zeros(size_range(buffer.count, self.region.graph.signature.dims)[2])
            self._constants[buffer] = made.to(device, buffer.dtype).contiguous()
        return self._constants[buffer]

    def _generate(self, task: Task, tile: Tile) -> Kernel:
        return _TEMPLATES[task.kind][1](self.schedule, task, tile, self.gpu)
