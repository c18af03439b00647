"""The op table. Importing a module registers its ops."""

from kilnrt.frontends.paddle.ops import (  # noqa: F401
    activation,
    control,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    layout,
    normalization,
    products,
    quantization,
    reduction,
)
from kilnrt.frontends.paddle.ops.table import OPS as OPS
