"""`kilnrt inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from kilnrt.cli import common
from kilnrt.reports.table import printable, table


def inspect(file: Annotated[Path, Argument(help="A .kiln file.")], json: common.Json = False) -> None:
    """Describe a .kiln file from its manifest, without loading it."""
    import msgspec

    from kilnrt.artifact import container
    from kilnrt.reports.report import Report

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
    sections = [
        printable(f"{file}: format {manifest.format}, {sum(sizes.values()) / 2**20:.1f} MiB, built with {versions}"),
        "Inputs\n" + table(("name", "type", "shape"), inputs),
        printable(f"Results: {', '.join(signature.result_names)}"),
        str(report),
    ]
    common.show(json, msgspec.to_builtins(data), "\n\n".join(sections))
