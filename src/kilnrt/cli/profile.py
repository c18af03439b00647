"""`kilnrt profile`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import kilnrt
from kilnrt.cli import common, running
from kilnrt.cli.shapes import inputs
from kilnrt.core.errors import KilnError

View = StrEnum("View", ("tree", "summary", "layers", "ops"))
_MARKED_CALLS = 3


def profile(
    model: common.Runnable = None,
    onnx: common.Onnx = None,
    engine: common.LoadEngine = None,
    shapes: common.Shapes = None,
    precision: common.Precision = None,
    device: common.DeviceName = None,
    uncompiled: Annotated[bool, Option("--uncompiled", help="Profile the model in PyTorch instead.")] = False,
    compare: Annotated[bool, Option("--compare", help="Show it before and after compiling, side by side.")] = False,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="An .html, .csv, .json or .trace.json file. May be repeated.")
    ] = None,
    view: Annotated[View | None, Option(case_sensitive=False, help="Show this one table.")] = None,
    sort: Annotated[str | None, Option(help="A column to sort by, such as time_us.")] = None,
    match: Annotated[str | None, Option(help="Keep the rows that hold this text.")] = None,
    depth: Annotated[int | None, Option(min=0, help="The deepest level to show.")] = None,
    top: Annotated[int | None, Option(min=1, help="The most rows to show at each level.")] = None,
    columns: Annotated[list[str] | None, Option(help="Such as name:40,time_us,stack. A number is a width.")] = None,
    width: Annotated[int | None, Option(min=1, help="The table's width. [default: the terminal's]")] = None,
    nvtx: Annotated[bool, Option("--nvtx", help="Only run it with NVTX ranges, for Nsight.")] = False,
    json: common.Json = False,
) -> None:
    """Show where the time goes, by the model's own layers."""
    from kilnrt.reports.comparison import Change
    from kilnrt.reports.exports import writer_for
    from kilnrt.reports.profile_rows import Row
    from kilnrt.reports.table import tabulate

    model = common.the_model(model, onnx, engine)
    if uncompiled and (compare or precision):
        raise KilnError("--uncompiled goes with neither --compare nor --precision.")
    if nvtx and (compare or output):
        raise KilnError("--nvtx measures nothing itself, so it goes with neither --compare nor --output.")
    if compare and view not in (None, "tree", "summary"):
        raise KilnError("--compare has the views tree and summary.")
    for path in output or ():
        writer_for(path)
    common.require_outputs(output or (), [model])
    given = {"sort": sort, "match": match, "depth": depth, "top": top, **_columns(common.listed(columns))}
    options = {name: value for name, value in given.items() if value is not None}
    tabulate([Change("", "") if compare else Row("", "op")], **options)  # A mistake shows before the work.

    before = after = None
    with common.results_only_on_stdout():
        if uncompiled or compare:
            measure = kilnrt.run_with_nvtx if nvtx else kilnrt.profile
            before = measure(model, inputs(shapes, None, None, None), device=device)
        if not uncompiled:
            fast = running.open_model(model, shapes, precision, device)
            after = _measured(fast, running.synthetic_inputs(fast, shapes), nvtx)
    if (result := after or before) is None:
        common.show(json, {}, "Ran the model with NVTX ranges.")
        return
    for path in output or ():
        result.save(path, before if compare else None)
    if before and after:
        comparison = before.compare(after)
        body = comparison.table(view != "tree", width=width, **options)
        common.show(json, comparison.to_dict(), f"{comparison.heading(width)}\n\n{body}")
    elif view or options:
        body = result.table(view or "summary", width=width, **options)
        common.show(json, result.to_dict(), f"{result.heading(width)}\n\n{body}")
    else:
        common.show(json, result.to_dict(), result.overview(width))


def _measured(fast: Any, leaves: list[Any], nvtx: bool) -> Any:
    if isinstance(fast, kilnrt.EngineModel):
        if not nvtx:
            return fast.profile_flat(leaves)
        with fast.executor.capturing("never"):  # TensorRT marks its own layers, where no CUDA graph hides them.
            for _ in range(_MARKED_CALLS):
                fast.call_flat(leaves)
        return None
    from kilnrt.profiler.compiled import mark_program, profile_program

    deployed = fast.deployed(leaves)
    return mark_program(deployed, _MARKED_CALLS) if nvtx else profile_program(deployed)


def _columns(given: list[str] | None) -> dict[str, Any]:
    if not given:
        return {}
    pairs = [(name.strip(), width.strip()) for name, _, width in (item.partition(":") for item in given)]
    widths = {name: int(width) if width.isdecimal() else width for name, width in pairs if width}
    return {"columns": [name for name, _ in pairs], "widths": widths}
