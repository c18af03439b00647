"""`kilnrt build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import kilnrt
from kilnrt.cli import array_files, common
from kilnrt.cli.shapes import inputs
from kilnrt.core.calibration import Calibration
from kilnrt.core.errors import KilnError
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import byte_count
from kilnrt.reports.text import printable

_MODEL_SUFFIXES = (".kiln", ".onnx", ".pt2", ".json", ".pdmodel", ".pdiparams")


def build(
    model: common.Model = None,
    onnx: common.Onnx = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The .kiln file. [default: model.kiln]")] = None,
    save_engine: Annotated[Path | None, Option("--save-engine", help="Write one plain TensorRT engine.")] = None,
    shapes: common.Shapes = None,
    min_shapes: common.MinShapes = None,
    opt_shapes: common.OptShapes = None,
    max_shapes: common.MaxShapes = None,
    data: common.Data = None,
    precision: common.Precision = None,
    no_tf32: Annotated[bool, Option("--no-tf32", help="Keep FP32 convolutions from computing in TF32.")] = False,
    fp32_ops: Annotated[list[str] | None, Option(help="Ops or modules to keep in FP32.")] = None,
    calibration: Annotated[str | None, Option(help="For int8 and fp8: max, percentile, mse or entropy.")] = None,
    scales: Annotated[Path | None, Option(help="Take the scales from this file instead of calibrating.")] = None,
    save_scales: Annotated[Path | None, Option(help="Write the calibrated scales to this file.")] = None,
    tolerance: Annotated[float | None, Option(help="The relative error that int8, fp8 or auto may cost.")] = None,
    disable_pass: Annotated[list[str] | None, Option(help="Graph passes to leave out.")] = None,
    backends: Annotated[list[str] | None, Option(help="The back ends to try.")] = None,
    time_budget: Annotated[float | None, Option(help="Seconds after which no further plan is tried.")] = None,
    torch_executed_ops: common.TorchOps = None,
    min_block_size: common.MinBlockSize = None,
    require_full_compilation: Annotated[
        bool, Option("--require-full-compilation", help="Fail unless TensorRT can take every op.")
    ] = False,
    repair: Annotated[bool, Option(help="Narrow a fault of a back end down, and work around it.")] = True,
    refittable: Annotated[bool, Option("--refittable", "--refit", help="Let `kilnrt refit` change weights.")] = False,
    cache: Annotated[bool, Option(help="Use and fill the cache of builds.")] = True,
    cache_dir: Annotated[Path | None, Option(help="The cache's folder. [default: ~/.cache/kilnrt]")] = None,
    cuda_graphs: Annotated[int | None, Option(help="The most CUDA graphs to keep. 0 turns them off.")] = None,
    device: common.DeviceName = None,
    dla_core: Annotated[int | None, Option("--dla-core", help="Build for this DLA core.")] = None,
    allow_gpu_fallback: Annotated[
        bool, Option("--allow-gpu-fallback", help="Let the GPU run what the DLA cannot.")
    ] = False,
    workspace: Annotated[str | None, Option(help="TensorRT's workspace limit, in MiB or as in 4G.")] = None,
    optimization_level: Annotated[int | None, Option(help="TensorRT's optimisation level, 0 to 5.")] = None,
    timing_cache: Annotated[str | None, Option(help="A file for TensorRT's timing or runtime cache.")] = None,
    dump_dir: Annotated[str | None, Option(help="A folder for the graph and each network, as text.")] = None,
    json: common.Json = False,
) -> None:
    """Compile, verify and save a model."""
    model = common.the_model(model, onnx)
    if dla_core is not None and device is not None:
        raise KilnError("Give --dla-core or --device, not both.")
    output = output or (None if save_engine else Path("model.kiln"))
    files = {key: path for key, path in (("output", output), ("engine", save_engine), ("scales", save_scales)) if path}
    common.require_outputs([*files.values(), timing_cache], [model, *array_files.batch_files(data), scales])
    if output and output.suffix.lower() != ".kiln":
        raise KilnError(f"--output is a file that ends in .kiln, not {output}. For an engine, use --save-engine.")
    if save_engine and save_engine.suffix.lower() in _MODEL_SUFFIXES:
        raise KilnError(f"--save-engine writes a TensorRT engine. End its name in .engine, not {save_engine.suffix}.")
    named = device if dla_core is None else f"dla:{dla_core}"
    given = inputs(shapes, min_shapes, opt_shapes, max_shapes)
    calibrates = calibration or scales or save_scales
    options: dict[str, Any] = {
        "device": named and kilnrt.Device(named, allow_gpu_fallback=allow_gpu_fallback),
        "precision": precision,
        "fp32_ops": common.listed(fp32_ops),
        "calibration": Calibration(calibration or "max", save=save_scales, load=scales) if calibrates else None,
        "tolerance": tolerance,
        "disabled_passes": common.listed(disable_pass),
        "backends": common.listed(backends),
        "time_budget": time_budget,
        "torch_executed_ops": common.listed(torch_executed_ops),
        "min_block_size": min_block_size,
        "require_full_compilation": require_full_compilation,
        "repair": repair,
        "refittable": refittable,
        "cache": cache and (cache_dir or True),
        "cuda_graphs": cuda_graphs,
        "tensorrt": kilnrt.TensorRTOptions(
            workspace=None if workspace is None else _workspace(workspace),
            optimization_level=optimization_level,
            timing_cache=timing_cache,
            dump_dir=dump_dir,
        ),
    }
    if no_tf32:
        import torch

        torch.backends.cudnn.allow_tf32 = False
    with common.results_only_on_stdout():
        engine = kilnrt.build_engine(model, given, data=array_files.batches(data), **options) if save_engine else b""
        fast = kilnrt.compile(model, given, data=array_files.batches(data), **options) if output else None
    if save_engine:
        with atomic_write(save_engine) as file:
            file.write(engine)
    if fast and output:
        fast.save(output)
    result = {key: str(path) for key, path in files.items()} | {"report": fast and fast.report.to_dict()}
    wrote = "\n".join(f"Wrote {printable(path)}" for path in files.values())
    common.show(json, result, f"{fast.report}\n\n{wrote}" if fast else wrote)


def _workspace(text: str) -> int:
    """trtexec writes it as one of several pools, as in `workspace:4G`."""
    return byte_count(text.lower().removeprefix("workspace:"), "The workspace, which is the only pool to set,", "m")
