"""Where in the user's model a node came from."""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "torch/", "<eval_with_key>")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class Origin:
    """`module` is a path such as "encoder.layer.0", and is empty for the model itself."""

    op: str = ""
    module: str = ""
    module_type: str = ""
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        module = self.module or "the model"
        return f"{module} ({PurePath(self.file).name}:{self.line})" if self.file else module


def origins(*nodes: Node) -> tuple[Origin, ...]:
    """A node that replaced several has the origins of them all."""
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.meta.get("origins", ())))


def where(node: Node) -> str:
    return str(next(iter(origins(node)), Origin()))


def is_users_file(path: str) -> bool:
    return not path.startswith(_LIBRARIES) and Path(path).parent != _STANDARD_LIBRARY


def read_origins(op: str, meta: Mapping[str, Any], prefix: str = "") -> tuple[Origin, ...]:
    """The origin that `torch.export` recorded for a node. `prefix` is the path of the user's model."""
    if annotated := meta.get("custom", {}).get("origins"):
        return annotated
    path, module_type = next(reversed(meta.get("nn_module_stack", {}).values()), ("", ""))
    frames = [frame for frame in _FRAME.findall(meta.get("stack_trace") or "") if is_users_file(frame[0])]
    file, line = frames[-1] if frames else ("", 0)
    if path.startswith("_empty_nn_module_stack"):
        path = module_type = ""
    return (Origin(op, path.removeprefix(prefix).lstrip("."), module_type.rpartition(".")[2], file, int(line)),)
