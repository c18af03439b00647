"""An engine that any tool built: what it takes and gives, and a step that runs it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kilnrt.core import cuda
from kilnrt.core.errors import BuildError, InputError, summary
from kilnrt.core.inputs import Dim
from kilnrt.core.signature import Signature, Sizes, TensorSpec
from kilnrt.core.structure import Structure
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.engine import Binding, EngineLayout, EngineStep
from kilnrt.runtime.tensorrt_library import Library, find_library

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    **{name: name.lower() for name in ("BOOL", "INT8", "UINT8", "INT32", "INT64")},
}

Range = tuple[tuple[int, ...], ...]
"""The smallest, the usual and the largest."""


@dataclass(frozen=True)
class Port:
    """An input or an output. `ranges` has an input's shapes in each profile, or its values if it `holds_shape`."""

    name: str
    is_input: bool
    dtype: str
    shape: tuple[int, ...]
    holds_shape: bool = False
    ranges: tuple[Range, ...] = ()
    refusal: str = ""

    @property
    def summary(self) -> str:
        if self.refusal or len({corner for three in self.ranges for corner in three}) <= 1:
            return self.refusal
        profiles = (" / ".join("x".join(map(str, corner)) for corner in three) for three in self.ranges)
        return "holds " * self.holds_shape + "; ".join(profiles)


def described(flavour: str, plan: Any) -> tuple[list[Port], dict[str, Any]]:
    """Its ports and a few figures. TensorRT for RTX 1.6 leaves the weights unread."""
    if not cuda.gpu_count():
        raise BuildError("TensorRT opens an engine only on a GPU, and there is none.")
    library = find_library(flavour)
    library.trt.init_libnvinfer_plugins(library.logger, "")
    runtime = library.trt.Runtime(library.logger)
    if hasattr(runtime, "defer_weights_loading"):
        runtime.defer_weights_loading = True
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise library.failure("could not load the engine")
    facts = {
        "layers": engine.num_layers,
        "profiles": engine.num_optimization_profiles,
        "scratch_bytes": engine.device_memory_size_v2,
        "refittable": engine.refittable,
    }
    return ports_of(library, engine), facts


def ports_of(library: Library, engine: Any) -> list[Port]:
    trt, profiles = library.trt, range(engine.num_optimization_profiles)

    def port(name: str) -> Port:
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        kind, shape = engine.get_tensor_dtype(name).name, tuple(engine.get_tensor_shape(name))
        on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
        holds_shape, ranges = is_input and engine.is_shape_inference_io(name), []
        if holds_shape:
            ranges = [engine.get_tensor_profile_values(number, name) for number in profiles]
        elif is_input:
            ranges = [engine.get_tensor_profile_shape(name, number) for number in profiles]
        refusals = {
            f"is {kind}, which no array can hold": kind not in _DTYPES,
            "is not laid out in plain row-major order": engine.get_tensor_format(name) != trt.TensorFormat.LINEAR,
            "is a shape that the engine writes to the host": on_host and not is_input,
            "is written over an input": not is_input and getattr(engine, "get_aliased_input_tensor", _none)(name),
        }
        refusal = next((reason for reason, applies in refusals.items() if applies), "")
        corners = tuple(tuple(map(tuple, three)) for three in ranges)
        return Port(name, is_input, _DTYPES.get(kind, kind.lower()), shape, holds_shape, corners, refusal)

    return [port(engine.get_tensor_name(index)) for index in range(engine.num_io_tensors)]


@dataclass(frozen=True)
class EngineSignature(Signature):
    """The dims' ranges span all of `profiles`, each of which has the dims' own three corners."""

    profiles: tuple[Range, ...] = ()

    def profile_for(self, values: Sizes) -> int:
        """Of those that allow the sizes, the one that was tuned nearest to them."""
        distances = {
            number: sum(abs(size - tuned) for size, tuned in zip(values, usual, strict=True))
            for number, (low, usual, high) in enumerate(self.profiles)
            if all(a <= size <= b for a, size, b in zip(low, values, high, strict=True))
        }
        if not distances:
            allowed = (f"from {self.sizes_text(low)} to {self.sizes_text(high)}" for low, _, high in self.profiles)
            raise InputError(f"No profile of the engine takes {self.sizes_text(values)}. They go {'; '.join(allowed)}.")
        return min(distances, key=distances.__getitem__)

    def checked(self, values: Sizes) -> Sizes:
        self.profile_for(values)
        return values

    def corner(self, which: str) -> Sizes:
        return self.profiles[0][("min", "opt", "max").index(which)]

    def all_sizes(self) -> list[Sizes]:
        """With several dims, only the corners are known to be valid: an engine does not say which must be equal."""
        if len(self.dims) == 1:
            return sorted({(size,) for (low,), _, (high,) in self.profiles for size in range(low, high + 1)})
        return sorted({corner for profile in self.profiles for corner in profile})


def signature_of(ports: list[Port], profile_count: int) -> EngineSignature:
    """Each size that varies is a dim of its own, named after its input and axis."""
    varying: dict[str, list[tuple[int, ...]]] = {}

    def sizes(port: Port) -> tuple[int | str, ...]:
        found: list[int | str] = []
        for axis in range(len(port.ranges[0][0])):
            corners = [tuple(corner[axis] for corner in three) for three in port.ranges]
            if len(seen := {size for three in corners for size in three}) > 1:
                varying[f"{port.name}.{axis}"] = corners
            found.append(f"{port.name}.{axis}" if len(seen) > 1 else seen.pop())
        return tuple(found)

    inputs = tuple(
        TensorSpec(p.name, p.dtype, p.shape, holds=sizes(p)) if p.holds_shape else TensorSpec(p.name, p.dtype, sizes(p))
        for p in ports
        if p.is_input
    )
    results, leaf = tuple(port.name for port in ports if not port.is_input), Structure("leaf")
    return EngineSignature(
        parameters=tuple(spec.name for spec in inputs),
        arguments={spec.name: leaf for spec in inputs},
        defaults={},
        inputs=inputs,
        dims=tuple(
            Dim(name, min=min(c[0] for c in corners), opt=corners[0][1], max=max(c[2] for c in corners))
            for name, corners in varying.items()
        ),
        result=leaf if len(results) == 1 else Structure("tuple", tuple(range(len(results))), (leaf,) * len(results)),
        result_names=results,
        source_on_cpu=True,
        profiles=tuple(
            tuple(tuple(corners[number][which] for corners in varying.values()) for which in range(3))
            for number in range(profile_count)
        ),
    )


class PlainEngineStep(EngineStep):
    """It takes the inputs that hold no shape. The values of the others follow from the sizes."""

    def __init__(self, library: Library, loaded: tuple[Any, Any], arrays: Arrays) -> None:
        engine = loaded[1]
        ports = ports_of(library, engine)
        for port in filter(lambda port: port.refusal, ports):
            raise BuildError(f"its tensor {port.name!r} {port.refusal}")
        if _is_stripped(library, engine):
            raise BuildError("it was built without its weights")
        self.signature = signature = signature_of(ports, engine.num_optimization_profiles)
        layout = EngineLayout(
            tuple(dim.name for dim in signature.dims),
            tuple(Binding(spec.name, spec.dtype, spec.shape) for spec in signature.inputs if spec.holds is None),
            (),
            tuple(Binding(port.name, port.dtype, (None,) * len(port.shape)) for port in ports if not port.is_input),
            branches=True,  # For all that is known.
        )
        super().__init__(library, None, layout, arrays, loaded=loaded)
        self._resize(self._for_any_sizes(), signature.corner("opt"))

    def _resize(self, context: Any, sizes: Sizes) -> None:
        signature, handle = self.signature, context.handle
        context.sizes = None
        self.library.errors.clear()
        number = signature.profile_for(sizes)
        is_active = handle.active_optimization_profile == number
        if not (is_active or handle.set_optimization_profile_async(number, self.arrays.stream())):
            raise self.library.failure(f"could not select profile {number}")
        holders = [spec for spec in signature.inputs if spec.holds is not None]
        context.held = [np.array(signature.held_at(spec, sizes), spec.dtype) for spec in holders]
        for spec, values in zip(holders, context.held, strict=True):
            handle.set_tensor_address(spec.name, values.ctypes.data)
        try:
            super()._resize(context, sizes)
        except (BuildError, RuntimeError, ValueError) as error:  # The bindings raise on a shape that is not valid.
            if not isinstance(error, BuildError):
                error = self.library.failure("finds no shapes for the results")
            elif unknown := [b.name for b in self.layout.outputs if -1 in tuple(handle.get_tensor_shape(b.name))]:
                raise BuildError(f"the size of its output {unknown[0]!r} depends on the data") from None
            raise InputError(
                f"The inputs do not fit each other at {signature.sizes_text(sizes)}. {summary(error)}"
            ) from None


def _is_stripped(library: Library, engine: Any) -> bool:
    """Such an engine loads and runs, and gives wrong answers. Any other has the size -1, from TensorRT 10.13 on."""
    kinds = getattr(library.trt, "EngineStat", None)
    size = engine.get_engine_stat(kinds.STRIPPED_WEIGHTS_SIZE) if kinds else -1
    return size > 0 or (size == 0 and engine.refittable)


def _none(_: str) -> None:
    return None
