"""`kilnrt bench`."""

from __future__ import annotations

from functools import partial
from typing import Annotated

from typer import Option

from kilnrt.cli import common, running
from kilnrt.reports.text import printable


def bench(
    model: common.Runnable = None,
    onnx: common.Onnx = None,
    engine: common.LoadEngine = None,
    shapes: common.Shapes = None,
    precision: common.Precision = None,
    device: common.DeviceName = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to measure for.")] = 2.0,
    json: common.Json = False,
) -> None:
    """Time whole calls, with inputs that are already on the device."""
    import statistics

    from kilnrt.runtime.latency import latencies_ms

    fast = running.open_model(common.the_model(model, onnx, engine), shapes, precision, device)
    inputs = running.synthetic_inputs(fast, shapes)
    with common.results_only_on_stdout():
        times = sorted(latencies_ms(partial(fast.call_flat, inputs), fast.executor.arrays, seconds))
    figures = {"min": times[0], "median": statistics.median(times), "p99": times[len(times) * 99 // 100]}
    used = {spec.name: list(tensor.shape) for spec, tensor in zip(fast.signature.inputs, inputs, strict=True)}
    data = {
        "device": fast.report.device,
        "plan": fast.report.plan,
        "shapes": used,
        "calls": len(times),
        "latency_ms": figures,
    }
    heading = printable(f"{fast.report.plan} on {fast.report.device}, {used}, {len(times)} calls")
    common.show(json, data, f"{heading}\n" + ", ".join(f"{name} {ms:.3f} ms" for name, ms in figures.items()))
