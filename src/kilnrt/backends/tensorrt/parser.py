"""An engine that TensorRT's own parser makes from an ONNX file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kilnrt.backends.tensorrt.builder import build_network, new_network
from kilnrt.backends.tensorrt.network import DTYPES, has_branches
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError
from kilnrt.core.events import Events
from kilnrt.core.options import TensorRTOptions
from kilnrt.core.signature import Signature
from kilnrt.ir.nodes import dtype_name
from kilnrt.runtime.engine import Binding, EngineLayout
from kilnrt.runtime.tensorrt_library import Library


def parse_plan(
    path: Path,
    signature: Signature,
    library: Library,
    options: TensorRTOptions,
    device: Device,
    events: Events,
    tf32: bool,
) -> tuple[Any, EngineLayout]:
    """The engine takes the signature's inputs and gives its results, whose shapes only the engine knows."""
    builder, network = new_network(library)
    parser = library.trt.OnnxParser(network, library.logger)  # It owns the weights until the build ends.
    if not parser.parse_from_file(str(path)):
        causes = [
            f"{e.node_operator()} {e.node_name()}: {e.desc()}" for e in map(parser.get_error, range(parser.num_errors))
        ]
        library.errors.extendleft(causes[:1])
        raise library.failure(f"could not parse {path.name}")
    inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
    outputs = {tensor.name: tensor for tensor in map(network.get_output, range(network.num_outputs))}
    if inputs.keys() != {spec.name for spec in signature.inputs} or not outputs.keys() >= set(signature.result_names):
        raise BuildError("the parser names the inputs or the results otherwise than the file does")
    for spec in signature.inputs:
        if inputs[spec.name].is_shape_tensor:
            raise BuildError(f"the parser reads the input {spec.name!r} as a shape, which it takes from the host")
        inputs[spec.name].shape = [size if isinstance(size, int) else -1 for size in spec.shape]
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                inputs[spec.name].set_dimension_name(axis, size)
    types = {name: dtype_name(dtype) for dtype, name in DTYPES.items()}

    def binding(tensor: Any, shape: tuple[Any, ...]) -> Binding:
        if tensor.dtype.name not in types:
            raise BuildError(f"the parser gives {tensor.name!r} the type {tensor.dtype.name}")
        return Binding(tensor.name, types[tensor.dtype.name], shape)

    layout = EngineLayout(
        tuple(dim.name for dim in signature.dims),
        tuple(binding(inputs[spec.name], spec.shape) for spec in signature.inputs),
        (),
        tuple(binding(outputs[name], (None,) * len(outputs[name].shape)) for name in signature.result_names),
        device.dla_core,
        branches=has_branches(library, network),
    )
    if [b.dtype for b in layout.inputs] != [spec.dtype for spec in signature.inputs]:
        raise BuildError("the parser changes the type of an input")
    return build_network(builder, network, layout, signature.dims, library, options, device, events, tf32), layout
