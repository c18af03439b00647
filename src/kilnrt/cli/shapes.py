"""Shapes as people type them: `x:1x3x224x224`, `1,3,224,224`, `ids:8x128:int64,mask:8x128`."""

from __future__ import annotations

import re
from typing import Any

from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Input
from kilnrt.core.spellings import SHAPE, sizes_in

_NAME = r"""'[^']+'|"[^"]+"|[^,;]+?"""
_ITEM = re.compile(
    rf"\s*(?:({_NAME}) *[:=] *)??({SHAPE})(?: *: *(?!scalar)([a-z][\w.]*))?(?:\s*[,;]|\s*$|\s+(?=\S+[:=]))", re.I
)

Shapes = dict[str | int, tuple[tuple[int, ...], str | None]]


def parse(text: str, flag: str) -> Shapes:
    """The shape and type of each input, by name or, where none is given, by position."""
    shapes: Shapes = {}
    position = 0
    while position < len(text) or not shapes:
        item = _ITEM.match(text, position)
        if not item:
            is_open = re.search(r"-1|\?|None", text)
            advice = " For a size that varies, give --min-shapes, --opt-shapes and --max-shapes." if is_open else ""
            raise InputError(
                f"{flag} cannot read {text[position:]!r:.80}. Write it as x:1x3x224x224,ids:1x128:int64.{advice}"
            )
        name, sizes, dtype = item.groups()
        key = name.strip("'\"") if name else len(shapes)
        if key in shapes:
            raise InputError(f"{flag} names {key!r} twice.")
        shapes[key] = sizes_in(sizes), dtype
        position = item.end()
    if len(set(map(type, shapes))) > 1:
        raise InputError(f"{flag} must name every input, or none.")
    return shapes


def inputs(fixed: str | None, low: str | None, usual: str | None, high: str | None) -> Any:
    """The `inputs` for `kilnrt.compile`. Beside a range, `--shapes` gives the usual shapes, as in trtexec."""
    flags = {"--shapes": fixed, "--opt-shapes": usual, "--min-shapes": low, "--max-shapes": high}
    shapes, opt, smallest, largest = (parse(text, flag) if text is not None else {} for flag, text in flags.items())
    if smallest.keys() != largest.keys():
        raise InputError("--min-shapes and --max-shapes must name the same inputs.")
    described = {}
    for key in (opt := shapes | opt) | smallest:
        dtype = next((given[key][1] for given in (opt, smallest, largest) if key in given and given[key][1]), None)
        shape = opt[key][0] if key in opt else None
        if key in smallest:
            described[key] = Input(None, dtype, min_shape=smallest[key][0], opt_shape=shape, max_shape=largest[key][0])
        else:
            described[key] = Input(shape, dtype)
    if len(set(map(type, described))) > 1:
        raise InputError("The shape flags must all name their inputs, or none.")
    return list(described.values()) if 0 in described else described or None
