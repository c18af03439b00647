"""The ONNX front end."""

from __future__ import annotations

from collections.abc import Callable

from kilnrt.core.extras import needs
from kilnrt.frontends.imported.table import Function

with needs("onnx"):
    from kilnrt.frontends.onnx.ops import OPS
    from kilnrt.frontends.onnx.reader import from_proto, op_name, read
    from kilnrt.frontends.onnx.runtime import run_step

__all__ = ["OPS", "from_proto", "onnx_op", "read", "run_step"]


def onnx_op(name: str, domain: str = "") -> Callable[[Function], Function]:
    """Teach kilnrt an ONNX op, or replace one, with a function written in PyTorch.

    The node's inputs are the positional arguments, and its attributes are the keywords. Annotate an input as `int`,
    `float` or `list[int]` to get its value as Python numbers. Return a tuple for several outputs.
    """
    return OPS.register(op_name(domain, name))
