"""From a network to a serialized engine."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnrt.backends.base import NO_TF32
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.progress import interruptible, monitor
from kilnrt.backends.tensorrt.translate import translate
from kilnrt.core.device import Device
from kilnrt.core.errors import KilnError
from kilnrt.core.events import Events
from kilnrt.core.files import atomic_write
from kilnrt.core.inputs import Dim
from kilnrt.core.options import TensorRTOptions
from kilnrt.core.spool import Spool
from kilnrt.ir.outline import outline
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.region import Region
from kilnrt.ir.symbolic import size_range
from kilnrt.runtime.engine import EngineLayout
from kilnrt.runtime.tensorrt_library import Library


def build_plan(
    region: Region,
    library: Library,
    options: TensorRTOptions,
    device: Device,
    events: Events,
    names: tuple[Sequence[str], Sequence[str]] | None = None,
    outside: dict[str, Any] | None = None,
    refittable: bool = False,
) -> tuple[Any, EngineLayout]:
    """The engine as a buffer, and how to call it. `outside` receives weights that the engine takes as inputs."""
    builder, raw = new_network(library)
    # A product that is split in three for FP32's sake could not be fused with its quantisation.
    tf32 = region.graph.allows_tf32() or bool(region.graph.count(QUANTIZE))
    tf32 = tf32 and not any(NO_TF32 in node.meta for node in region.nodes)
    net = Network(library, raw, region.graph, options, tf32)
    net.outside, net.device, net.refittable = outside, device.to_torch(), refittable
    with net.packing:
        layout = translate(net, region, names)
    layout = replace(layout, dla_core=device.dla_core, outline=outline(region), packing=net.packing.saved())
    if options.dump_dir is not None:
        _dump(net, Path(options.dump_dir))
    dims, weights = region.graph.signature.dims, region.graph.weights.memory
    return build_network(builder, raw, layout, dims, library, options, device, events, net.tf32, weights), layout


def new_network(library: Library) -> tuple[Any, Any]:
    """A builder, and an empty network of it."""
    library.errors.clear()
    builder = _new_builder(library)
    # From TensorRT 11 on every network is strongly typed, and the flag may go.
    typed = getattr(library.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder, builder.create_network(0 if typed is None else 1 << int(typed))


def build_network(
    builder: Any,
    network: Any,
    layout: EngineLayout,
    dims: Sequence[Dim],
    library: Library,
    options: TensorRTOptions,
    device: Device,
    events: Events,
    tf32: bool,
    weights: Any = None,
) -> Any:
    """`weights` is the spool that the network reads, whose pages are given back during the build."""
    trt, config = library.trt, builder.create_builder_config()
    configure(config, library, options, device, tf32)
    _add_profile(builder, config, layout, dims)
    cache_path = None if library.is_rtx or not options.timing_cache else Path(options.timing_cache)
    if cache_path:
        cache = config.create_timing_cache(cache_path.read_bytes() if cache_path.is_file() else b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    with events.stage("build engine"):
        config.progress_monitor = progress = monitor(trt, events)
        try:
            plan = interruptible(lambda: _serialize(trt, builder, network, config), device, weights, progress.close)
        finally:
            progress.close()
    if plan is None:
        raise library.failure("could not build the engine")
    if cache_path:
        with atomic_write(cache_path) as file:
            file.write(config.get_timing_cache().serialize())
    return plan


def _serialize(trt: Any, builder: Any, network: Any, config: Any) -> Any:
    """Straight to a spool where the library can (TensorRT 10.13 on), which saves two copies of the weights."""
    if not hasattr(builder, "build_serialized_network_to_stream"):
        return builder.build_serialized_network(network, config)
    spool = Spool()

    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        def write(self, data: bytes) -> int:
            return spool.write(data)

    return spool.mapped() if builder.build_serialized_network_to_stream(network, config, Writer()) else None


def configure(config: Any, library: Library, options: TensorRTOptions, device: Device, tf32: bool) -> None:
    trt = library.trt
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Keeps each layer's metadata for the profiler.
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if device.dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = device.dla_core
        if device.allow_gpu_fallback:
            config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def require_dla_core(library: Library, device: Device) -> None:
    count = _new_builder(library).num_DLA_cores
    if device.dla_core is not None and device.dla_core >= count:
        raise KilnError(
            f"Device {device} is not there: {library} sees {count} DLA core(s). "
            'DLA needs a Jetson or DRIVE board and classic TensorRT. Use device="gpu:0" here.'
        )


def _new_builder(library: Library) -> Any:
    try:
        return library.trt.Builder(library.logger)
    except TypeError as error:  # This is how the bindings report that no builder was made.
        raise library.failure("could not start (classic TensorRT builds only on a GPU)") from error


def _add_profile(builder: Any, config: Any, layout: EngineLayout, dims: Sequence[Dim]) -> None:
    dynamic = [b for b in layout.inputs + layout.carriers if not all(isinstance(size, int) for size in b.shape)]
    if dynamic:
        profile = builder.create_optimization_profile()
        for binding in dynamic:
            profile.set_shape(binding.name, *zip(*(size_range(size, dims) for size in binding.shape), strict=True))
        config.add_optimization_profile(profile)


def _dump(net: Network, folder: Path) -> None:
    def described(tensors: list[Any]) -> str:
        return ", ".join(f"{t.name}: {t.dtype.name}{list(t.shape)}" for t in tensors if t is not None)

    lines = []
    for layer in map(net.raw.get_layer, range(net.raw.num_layers)):
        inputs = described([layer.get_input(index) for index in range(layer.num_inputs)])
        outputs = described([layer.get_output(index) for index in range(layer.num_outputs)])
        lines.append(f"{layer.name} {layer.metadata}\n    {inputs} -> {outputs}")
    number = next(n for n in itertools.count() if not (folder / f"network_{n}.txt").exists())
    for name, text in ((f"graph_{number}.txt", str(net.graph)), (f"network_{number}.txt", "\n".join(lines))):
        with atomic_write(folder / name) as file:
            file.write(f"{text}\n".encode())
