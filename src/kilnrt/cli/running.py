"""The model that a command runs, and inputs for it where none are given."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import kilnrt
from kilnrt.cli import shapes
from kilnrt.cli.common import results_only_on_stdout
from kilnrt.core.errors import InputError
from kilnrt.core.spellings import type_name, user_path

if TYPE_CHECKING:
    from kilnrt import CompiledModel


def open_model(
    model: str, given_shapes: str | None, precision: str | None, device: str | None, example: Any = None
) -> Any:
    """A model that must be compiled takes its shapes from `example`, unless they are given."""
    from kilnrt.artifact.engine_file import is_engine

    with results_only_on_stdout():
        suffix = Path(model).suffix.lower()
        is_program = suffix == ".kiln" or (suffix != ".pt2" and zipfile.is_zipfile(user_path(model)))
        if not (is_program or is_engine(model)):
            inputs = shapes.inputs(given_shapes, None, None, None) or example
            return kilnrt.compile(model, inputs, precision=precision, device=device)
        if precision is not None:
            raise InputError(f"{model} has its precision already. Choose it with `kilnrt build`.")
        return kilnrt.load(model, device=device)


def synthetic_inputs(fast: CompiledModel, given_shapes: str | None) -> list[Any]:
    """One tensor for each input, at the usual sizes except where `--shapes` says otherwise."""
    signature = fast.signature
    names = [spec.name for spec in signature.inputs]
    named = signature.named(signature.corner("opt"))
    given = shapes.parse(given_shapes, "--shapes") if given_shapes else {}
    wanted = {}
    for key, (shape, dtype) in given.items():
        if key not in (*names, *range(len(names))):
            raise InputError(f"--shapes names {key!r}, but the inputs are {', '.join(names)}.")
        spec = signature.inputs[key if isinstance(key, int) else names.index(key)]
        wanted[spec.name] = shape, type_name(dtype or spec.dtype)
        named |= {name: size for name, size in zip(spec.shape, shape, strict=False) if isinstance(name, str)}
    sizes = tuple(named.values())
    checked = signature.resolve(wanted.get(s.name, (signature.shape_at(s, sizes), s.dtype)) for s in signature.inputs)
    return fast.synthetic_inputs(checked)
