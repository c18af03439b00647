"""`kilnrt inspect`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument

from kilnrt.cli import common
from kilnrt.core.errors import InputError, KilnError


def inspect(
    file: Annotated[str | None, Argument(help="A .kiln file or a TensorRT engine.", show_default=False)] = None,
    engine: common.LoadEngine = None,
    json: common.Json = False,
) -> None:
    """Describe a .kiln file or a TensorRT engine, without loading its weights."""
    from kilnrt.artifact.engine_file import is_engine

    if bool(file) == bool(engine):
        raise InputError("Give one file: as the argument, or with --load-engine.")
    path = file or engine or ""
    data, sections = _engine(path) if engine or is_engine(path) else _program(path)
    common.show(json, data, "\n\n".join(sections))


def _program(file: str) -> tuple[Any, list[str]]:
    import msgspec

    from kilnrt.artifact import container
    from kilnrt.reports.report import Report
    from kilnrt.reports.table import table
    from kilnrt.reports.text import printable

    with container.opened(file) as (manifest, reader):
        sizes, report = reader.sizes, msgspec.convert(manifest.report, Report)
    signature = manifest.signature
    data = {
        "format": manifest.format,
        "versions": manifest.versions,
        "device": manifest.device,
        "inputs": signature.inputs,
        "dims": signature.dims,
        "results": signature.result_names,
        "steps": [step.backend for step in manifest.steps],
        "bytes": sizes,
        "report": report.to_dict(),
    }
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    inputs = [(spec.name, spec.dtype, signature.shape_text(spec)) for spec in signature.inputs]
    return msgspec.to_builtins(data), [
        printable(f"{file}: format {manifest.format}, {sum(sizes.values()) / 2**20:.1f} MiB, built with {versions}"),
        "Inputs\n" + table(("name", "type", "shape"), inputs),
        printable(f"Results: {', '.join(signature.result_names)}"),
        str(report),
    ]


def _engine(path: str) -> tuple[Any, list[str]]:
    """The header says what built it. For the rest, that TensorRT must open it on a GPU."""
    from kilnrt.artifact import engine_file
    from kilnrt.reports.table import table
    from kilnrt.reports.text import printable
    from kilnrt.runtime.plain_engine import described

    file = engine_file.opened(path)
    data: dict[str, Any] = {"built_with": file.built_with, "bytes": file.plan.nbytes}
    heading = printable(f"{path}: a TensorRT engine, {file.plan.nbytes / 2**20:.1f} MiB, built with {file.built_with}")
    try:
        with common.results_only_on_stdout():
            ports, facts = described(file.flavour, file.plan)
    except KilnError as error:
        return data | {"unread": str(error)}, [heading, printable(f"Its inputs and outputs cannot be read: {error}")]
    rows = [(port.name, "in" if port.is_input else "out", port.dtype, list(port.shape), port.summary) for port in ports]
    sections = [heading, ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in facts.items())]
    sections.append(table(("name", "", "type", "shape", "smallest / usual / largest, by profile"), rows))
    return data | facts | {"tensors": list(map(asdict, ports))}, sections
