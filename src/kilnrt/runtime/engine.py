"""A TensorRT engine as a step."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kilnrt.core import cuda
from kilnrt.core import sizes as size_math
from kilnrt.core.files import atomic_write
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.outline import Op
from kilnrt.runtime.tensorrt_library import Library


@dataclass(frozen=True)
class Binding:
    """An output's size is `None` if only the engine knows it."""

    name: str
    dtype: str
    shape: tuple[size_math.Expr, ...]


@dataclass(frozen=True)
class EngineLayout:
    """A carrier is an input that nothing reads. Its length tells the engine a dim that no input shows."""

    dims: tuple[str, ...]
    inputs: tuple[Binding, ...]
    carriers: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    dla_core: int | None = None
    outline: tuple[Op, ...] = ()
    branches: bool = False
    packing: dict[str, Any] | None = None


@dataclass
class _Context:
    handle: Any
    config: Any
    sizes: Sizes | None = None
    output_shapes: tuple[list[int], ...] = ()
    scratch_bytes: int = 0


def load_engine(library: Library, plan: Any, dla_core: int | None) -> tuple[Any, Any]:
    """The runtime, which must outlive the engine, and the engine."""
    runtime = library.trt.Runtime(library.logger)
    if dla_core is not None:
        runtime.DLA_core = dla_core
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise library.failure("could not load the engine")
    return runtime, engine


class EngineStep:
    """Scratch memory is taken for each run, so the engines of a program share one area.

    Changing a context's shapes invalidates the graphs captured from it, so each graph has its own context.
    `weights` are inputs of the engine by name. `loaded` is what `load_engine` gave for `plan`, if that is at hand.
    """

    def __init__(
        self,
        library: Library,
        plan: Any,
        layout: EngineLayout,
        arrays: Arrays,
        kernel_cache: str | None = None,
        kernels: bytes = b"",
        weights: dict[str, Any] | None = None,
        loaded: tuple[Any, Any] | None = None,
    ) -> None:
        self.weights = weights or {}
        self.library, self.plan, self.layout, self.arrays = library, plan, layout, arrays
        self._runtime, self.engine = loaded or load_engine(library, plan, layout.dla_core)
        self._kernels: Any = None
        if library.is_rtx:  # It compiles kernels for this GPU whenever a context is made.
            self._kernels = self.engine.create_runtime_config().create_runtime_cache()
            path = kernel_cache and Path(kernel_cache)
            if known := path.read_bytes() if path and path.is_file() else kernels:
                self._kernels.deserialize(known)
        self._reserved: dict[Sizes, _Context] = {}
        self._shared: _Context | None = self._new_context(specialised=False)
        if library.is_rtx and kernel_cache:
            with atomic_write(kernel_cache) as file:
                file.write(self._kernels.serialize())

    @classmethod
    def restored(
        cls, library: Library, settings: Any, buffers: dict[str, Any], arrays: Arrays, kernel_cache: str | None = None
    ) -> EngineStep:
        """From what `saved` gave."""
        weights = {name: arrays.from_bytes(data) for name, data in buffers.items() if name not in ("engine", "kernels")}
        layout = msgspec.convert(settings, EngineLayout)
        return cls(library, buffers["engine"], layout, arrays, kernel_cache, buffers.get("kernels", b""), weights)

    def reserve(self, sizes: Sizes) -> None:
        if sizes not in self._reserved:
            with cuda.setting_up:
                self._reserved[sizes] = self._new_context(specialised=True) if sizes else self._for_any_sizes()

    def twin(self) -> EngineStep:
        twin = copy.copy(self)
        twin._reserved, twin._shared = {}, None
        return twin

    def context_for(self, sizes: Sizes) -> _Context:
        return self._reserved.get(sizes) or self._for_any_sizes()

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        arrays, layout = self.arrays, self.layout
        context = self.context_for(sizes)
        if sizes and context is self._shared and cuda.is_capturing(arrays.stream()):
            self._reserved[sizes], self._shared = context, None  # The caller's own graph keeps it.
        if context.sizes != sizes:
            self._resize(context, sizes)
        handle = context.handle
        scratch = arrays.empty([context.scratch_bytes], "uint8")
        handle.set_device_memory(arrays.pointer(scratch), context.scratch_bytes)
        inputs = [arrays.dense(array) for array in inputs]
        outputs = [arrays.empty(shape, b.dtype) for b, shape in zip(layout.outputs, context.output_shapes, strict=True)]
        bound = [*inputs, *[scratch] * len(layout.carriers), *outputs]
        for binding, array in zip(layout.inputs + layout.carriers + layout.outputs, bound, strict=True):
            # An empty tensor has a null address, which TensorRT takes for one that was never set.
            handle.set_tensor_address(binding.name, arrays.pointer(array) or arrays.pointer(scratch))
        if not handle.execute_async_v3(arrays.stream()):
            raise self.library.failure("could not run the engine")
        return outputs

    def layers(self) -> list[dict[str, Any]]:
        """What TensorRT's inspector says of each layer, in the order in which they run."""
        trt, inspector = self.library.trt, self.engine.create_engine_inspector()
        layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON), strict=False)["Layers"]
        return [{"Name": layer} if isinstance(layer, str) else layer for layer in layers]

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with cuda.setting_up:  # Another thread's capture may add kernels.
            kernels = {} if self._kernels is None else {"kernels": memoryview(self._kernels.serialize())}
        weights = {name: self.arrays.to_bytes(array) for name, array in self.weights.items()}
        return msgspec.to_builtins(self.layout), {"engine": memoryview(self.plan), **kernels, **weights}

    def _for_any_sizes(self) -> _Context:
        if self._shared is None:
            with cuda.setting_up:
                self._shared = self._new_context(specialised=False)
        return self._shared

    def _new_context(self, specialised: bool) -> _Context:
        trt, config = self.library.trt, None
        allocation = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.library.is_rtx:
            config = self.engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(allocation)
            config.set_runtime_cache(self._kernels)
            # A graph keeps the kernels that it captured, so it must wait for those made for its shapes.
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if specialised else strategies.NONE
        handle = self.engine.create_execution_context(config or allocation)
        if handle is None:
            raise self.library.failure("could not prepare the engine for this GPU")
        handle.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY  # The detailed ranges slow each launch.
        for name, array in self.weights.items():
            handle.set_tensor_address(name, self.arrays.pointer(array))
        return _Context(handle, config)

    def _resize(self, context: _Context, sizes: Sizes) -> None:
        named = dict(zip(self.layout.dims, sizes, strict=True))

        def shape(binding: Binding) -> list[int]:
            return [size_math.evaluate(size, named) for size in binding.shape]

        context.sizes = None
        for binding in self.layout.inputs + self.layout.carriers:
            if not context.handle.set_input_shape(binding.name, shape(binding)):
                raise self.library.failure(f"refused the shape {shape(binding)}")
        context.output_shapes = tuple(list(context.handle.get_tensor_shape(b.name)) for b in self.layout.outputs)
        for found, expected in zip(context.output_shapes, map(shape, self.layout.outputs), strict=True):
            # Running on would write past the end of the output.
            if found != expected and (None not in expected or min(found, default=0) < 0):
                raise self.library.failure(f"computed the shape {found} where {expected} is right")
        if self.layout.branches:  # TensorRT for RTX 1.6 then gives an arbitrary size for particular shapes.
            needed = self.engine.device_memory_size_v2
        else:
            needed = context.handle.update_device_memory_size_for_shapes()
        context.scratch_bytes = max(needed, 256)
        context.sizes = sizes
