"""Shapes, types, amounts of memory and paths, as people type them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from kilnrt.core.errors import FileError, InputError

_SIZE = r"[0-9]{1,18}"
SHAPE = rf"[\[(]? *(?:{_SIZE}(?: *[x\u00d7*] *{_SIZE})+|{_SIZE}(?: *, *{_SIZE})*) *(?:,? *[\])])?|scalar|\[ *\]|\( *\)"

_TYPE_NAMES = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
    "float8_e4m3fn": ("fp8", "f8", "e4m3"),
    "int8": ("i8",),
    "uint8": ("u8",),
    "int32": ("i32",),
    "int64": ("i64", "long"),
}
_TYPES = {spelling: name for name, spellings in _TYPE_NAMES.items() for spelling in spellings}


def sizes_in(text: str) -> tuple[int, ...]:
    """The sizes of `1x3x224x224`, `1,3,224,224`, `[1, 3, 224, 224]` or `scalar`."""
    if not re.fullmatch(SHAPE, text.strip(), re.IGNORECASE):
        raise InputError(f"{text!r:.80} is no shape. Write it as 1x3x224x224, and use kilnrt.Dim for a varying size.")
    return tuple(map(int, re.findall("[0-9]+", text)))


def type_name(given: Any) -> str:
    """What torch calls a type that is given as text, or as torch's, NumPy's, Paddle's or TensorRT's object."""
    name = (given.__name__ if isinstance(given, type) else str(given)).strip().lower().rpartition(".")[2]
    return "int64" if given is int else _TYPES.get(name, name)


def byte_count(text: str, what: str, default_unit: str = "b") -> int:
    """`4G`, `4 GiB` and `4gb` are all 4 * 2**30, as they are for trtexec."""
    match = re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+) *(b|[kmgt](?:i?b)?)?\s*", text.lower())
    if not match:
        raise InputError(f"{what} is an amount of memory such as 512M or 4G, not {text!r:.80}.")
    return int(float(match[1]) * 1024 ** "bkmgt".index((match[2] or default_unit)[0]))


def user_path(given: Any) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it leaves a name such as `~old.onnx` as it is."""
    if not isinstance(given, str | os.PathLike) or not (text := os.fsdecode(given)) or "\0" in text:
        raise FileError(f"{given!r:.80} is not a path.")
    return Path(os.path.expanduser(text))
