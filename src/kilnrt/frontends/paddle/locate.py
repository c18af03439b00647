"""Finds a model's program and parameters from a file, a prefix or a folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from kilnrt.core.errors import CaptureError

_PROGRAMS = (".json", ".pdmodel")  # Of a model saved both ways, Paddle takes the first.
_PARAMETERS = ".pdiparams"
_TRAINING = (".pdparams", ".pdopt")
# Before Paddle 2, a model was a folder with these fixed names.
_OLD_PROGRAMS, _OLD_PARAMETERS = ("__model__", "model"), ("__params__", "params")


@dataclass(frozen=True)
class Files:
    """`parameters` need not exist, since a model may have none."""

    program: Path
    parameters: Path


def claims(path: Path) -> bool:
    if os.path.isdir(path):
        return not any(file.suffix.lower() == ".onnx" for file in path.iterdir()) or bool(_programs_in(path))
    if os.path.exists(path):
        return path.suffix.lower() in (*_PROGRAMS, _PARAMETERS, *_TRAINING) or path.name == "__model__"
    return any(_beside(path, suffix) for suffix in (*_PROGRAMS, _PARAMETERS))


def locate(path: Path) -> Files:
    suffix = path.suffix.lower() if os.path.isfile(path) else None
    if suffix in _TRAINING:
        raise CaptureError(f"{path} is a training checkpoint, with no program. Export the model with paddle.jit.save.")
    if suffix in _PROGRAMS or (suffix is not None and path.name in _OLD_PROGRAMS):
        return Files(path, _parameters_of(path))
    if suffix == _PARAMETERS:
        return Files(_program_at(path.with_suffix("")), path)
    # `paddle.jit.save(layer, "net")` may have written net.json beside a folder named net.
    is_prefix = not os.path.isdir(path) or (path.name and _beside(path, _PARAMETERS) and not _programs_in(path))
    program = _program_at(path) if is_prefix else _only_program_in(path)
    return Files(program, _parameters_of(program))


def _beside(prefix: Path, suffix: str) -> Path | None:
    return next(
        (Path(name) for name in (f"{prefix}{suffix}", f"{prefix}{suffix.upper()}") if os.path.isfile(name)), None
    )


def _program_at(prefix: Path) -> Path:
    found = [path for suffix in _PROGRAMS if (path := _beside(prefix, suffix))]
    if not found:
        raise CaptureError(f"There is no Paddle program at {prefix}.json or {prefix}.pdmodel.")
    return next(filter(_is_program, found), found[0])


def _parameters_of(program: Path) -> Path:
    if not program.suffix:
        named = [program.with_name(name) for name in _OLD_PARAMETERS]
        return next(filter(os.path.isfile, named), named[0])
    return _beside(program.with_suffix(""), _PARAMETERS) or program.with_suffix(_PARAMETERS)


def _is_program(path: Path) -> bool:
    """A model's folder often holds other JSON files. Paddle sorts its keys, so a program starts with base_code."""
    if path.suffix.lower() != ".json":
        return True
    with path.open("rb") as file:
        return b'"base_code"' in file.read(4096).replace(b"\0", b"")  # In UTF-16 too.


def _programs_in(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    prefixes = {
        path.with_suffix("")
        for path in files
        if path.suffix.lower() in _PROGRAMS and (_is_program(path) or _parameters_of(path).exists())
    }
    return sorted(map(_program_at, prefixes)) or [path for path in files if path.name in _OLD_PROGRAMS][:1]


def _only_program_in(folder: Path) -> Path:
    programs = _programs_in(folder)
    if not programs and (folder / "config.json").is_file():
        raise CaptureError(f"The folder {folder} holds no Paddle program. For a transformers model, write hf:{folder}.")
    if not programs:
        raise CaptureError(
            f"The folder {folder} holds no Paddle program, which is a .json or .pdmodel file. "
            "Export one with paddle.jit.save."
        )
    if len(programs) > 1:
        names = ", ".join(program.name for program in programs[:8])
        raise CaptureError(f"The folder {folder} holds several Paddle programs ({names}). Give the path of one.")
    return programs[0]
