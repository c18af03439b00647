"""Branches, loops and lists."""

from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported import values
from kilnrt.frontends.imported.control import branch, repeat
from kilnrt.frontends.imported.evaluator import Body
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.paddle.ops.layout import concat, stack
from kilnrt.frontends.paddle.ops.table import op


@op("if")
def if_(condition: Any, then: Body, otherwise: Body) -> tuple[Any, ...]:
    return branch(condition, then, otherwise)


@op("while")
def while_(condition: Any, *carried: Any, body: Body) -> tuple[Any, ...]:
    return repeat(body, condition, carried)


@op("select_input")
def select_input(mask: Tensor, options: list[Tensor]) -> Tensor:
    result = options[0]
    for index, option in enumerate(options[1:], 1):
        if option.shape != result.shape:
            raise Unsupported("a choice between tensors of different shapes, apart from its branch")
        result = torch.where(mask.reshape(()) == index, option, result)
    return result


@op("builtin.combine")
def combine(*items: Any) -> list[Any]:
    return list(items)


@op("builtin.split")
def take_apart(items: Any) -> tuple[Any, ...]:
    return tuple(items)


@op("builtin.slice")
def item(items: Any, index: int) -> Any:
    return items[index]


@op("create_array")
def create_array(dtype: torch.dtype | None = None) -> list[Any]:
    return []


@op("array_write")
def array_write(array: Any, x: Any, i: int) -> list[Any]:
    i = _fixed(i)
    return [*array[:i], *[None] * (i - len(array)), x, *array[i + 1 :]]


@op("array_read", "slice_array_dense")
def array_read(array: Any, starts: int, ends: Any = None) -> Any:
    return array[_fixed(starts)]


@op("slice_array")
def slice_array(array: Any, starts: int, ends: int) -> list[Any]:
    return array[_fixed(starts) : _fixed(ends)]


@op("array_length")
def array_length(array: Any) -> Any:
    return values.known([len(array)], torch.int64)


@op("array_to_tensor")
def array_to_tensor(array: list[Tensor], axis: int = 0, use_stack: bool = False) -> tuple[Tensor, Any]:
    sizes = [1 if use_stack else x.shape[axis] for x in array]
    return (stack if use_stack else concat)(array, axis), values.known(sizes, torch.int32)


def _fixed(position: Any) -> int:
    if not isinstance(position, int):
        raise Unsupported("a position in a list that depends on the inputs")
    return position
