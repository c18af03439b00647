"""Importing this package registers the converters. An op without one is decomposed and offered again."""

from kilnrt.backends.tensorrt.converters import (  # noqa: F401
    activation,
    arithmetic,
    convolution,
    indexing,
    layout,
    logic,
    normalization,
    products,
    reduction,
)
