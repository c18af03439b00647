"""Whether a graph pools the rows of a batch, which a probe with data can miss behind a threshold or a branch."""

import math

from torch.fx import Node

from kilnrt.core import sizes
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, aten, descendants, is_op, is_tensor

_READING_TYPES = (aten.new_zeros.default, aten.new_ones.default, aten.new_full.default, aten.new_empty.default)


def pools_rows(graph: Graph) -> bool:
    """True if a result needs a value that comes from the inputs, but has no part for each of their rows."""
    batch, inputs = graph.signature.batch, set(graph.inputs)
    if batch in (None, 0, 1):
        return False
    usual = graph.signature.named(graph.signature.corner("opt"))

    def has_rows(node: Node) -> bool:
        if isinstance(batch, int):
            return math.prod(sizes.evaluate(size, usual) for size in graph.shape(node)) % batch == 0
        return any(batch in sizes.dims_in(size) for size in graph.shape(node))

    needed = ancestors(graph.fx.output_node().all_input_nodes, stop=lambda node: is_op(node, *_READING_TYPES))
    from_inputs = descendants((node for node in needed if not is_op(node, *_READING_TYPES)), inputs.__contains__)
    return not all(has_rows(node) for node in from_inputs if is_tensor(node) and not graph.depends_on_data(node))
