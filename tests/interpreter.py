"""Runs the fused back end's kernels on the CPU, in Triton's interpreter."""

import re
import runpy

import torch
from gluon_emulation import emulated
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.core.sizes import evaluate
from kilnrt.runtime.kernels import place

_TYPES = {
    "*fp16": torch.half,
    "*fp32": torch.float,
    "*fp64": torch.double,
    "*i32": torch.int32,
    "*i64": torch.int64,
    "*i1": torch.bool,
    "*i8": torch.int8,
    "*fp8e4nv": torch.float8_e4m3fn,
}


def _convert_float(data, old, new, rounding, others=interpreter._convert_float):
    """The interpreter rounds to FP8 wrongly and does not saturate, as a GPU does."""
    if new.is_fp8():
        return torch.from_numpy(data.copy()).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    if old.is_fp8():
        wide = torch.from_numpy(data.copy()).view(torch.float8_e4m3fn).float().numpy()
        return wide.astype(f"float{new.primitive_bitwidth}")
    return others(data, old, new, rounding)


interpreter._convert_float = _convert_float


class InterpretedStep:
    """The real launches and memory plan, with tiles chosen at random, in memory that starts as NaN."""

    def __init__(self, region, folder, chooser):
        lowering = Lowering(region, Gpu(None, chooser.choice([2, 132]), 232448))
        tiles = {family: chooser.choice(family.tiles) for family in lowering.families}
        packed = lowering.pack_constants(torch.device("cpu"))
        self.layout = lowering.assemble(tiles)
        self.constants = packed.tensor_split(self.layout.constants[1:])
        self.kernels = []
        for family, tile in tiles.items():
            kernel = lowering.kernel(family, tile)
            source, names = emulated(kernel.source) if tile.preloads or tile.teams else (kernel.source, {})
            (path := folder / f"kernel{len(list(folder.iterdir()))}.py").write_text(source)
            self.kernels.append((runpy.run_path(str(path), names)["kernel"], kernel.signature))

    def run(self, inputs, sizes):
        layout, named = self.layout, dict(zip(self.layout.dims, sizes, strict=True))
        outputs = [
            torch.empty([evaluate(s, named) for s in b.shape], dtype=getattr(torch, b.dtype)) for b in layout.outputs
        ]
        buffers = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (*inputs, *outputs, *self.constants)]
        for output in buffers[len(inputs) : len(inputs) + len(outputs)]:
            output.fill_(255)
        counts = [evaluate(count, named) for count in layout.temporaries]
        offsets, total = place(
            counts, [[b - len(buffers) for b in launch.buffers if b >= len(buffers)] for launch in layout.launches]
        )
        arena = torch.full([total], 255, dtype=torch.uint8)
        buffers += [arena[offset : offset + count] for offset, count in zip(offsets, counts, strict=True)]
        for launch in layout.launches:
            function, signature = self.kernels[launch.binary]
            pointers = [
                buffers[number].view(_TYPES[kind]) for number, kind in zip(launch.buffers, signature, strict=False)
            ]
            matrices = [
                TensorDescriptor.from_tensor(
                    pointers[matrix.buffer].as_strided([evaluate(s, named) for s in matrix.shape], matrix.strides),
                    list(map(int, re.findall(r"[\[,](\d+)", kind))),
                )
                for matrix, kind in zip(
                    launch.matrices, signature[len(pointers) + 2 + len(launch.sizes) :], strict=True
                )
            ]
            function[(evaluate(launch.blocks, named),)](
                *pointers, arena, 0, *(evaluate(s, named) for s in launch.sizes), *matrices
            )
        return outputs
