"""The invariants that every pass must keep."""

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import form, is_aten, is_computed, is_tensor, is_weight, value
from kilnrt.torch_private import schema


def result_types(graph: Graph) -> list[object]:
    return [form(node) if is_tensor(node) else None for node in graph.outputs]


def verify(graph: Graph, expected_results: list[object], after: str) -> None:
    """A failure here is kilnrt's own fault, so it is no `KilnError`."""
    defined: set[Node] = set()
    for node in graph.fx.nodes:
        if problem := _problem(graph, node, defined):
            raise AssertionError(f"After {after}, {node.format_node()} {problem}.")
        defined.add(node)
    if result_types(graph) != expected_results:
        raise AssertionError(f"{after} changed the results from {expected_results} to {result_types(graph)}.")


def _problem(graph: Graph, node: Node, defined: set[Node]) -> str | None:
    if not defined.issuperset(node.all_input_nodes):
        return "uses a value before it is made"
    if is_weight(node) and node.target not in graph.weights.nodes:
        return "has no recipe"
    if is_computed(node) and not node.meta.get("origins"):
        return "has no origin"
    if is_computed(node) and node.users and value(node) is None:
        return "has no type"
    if is_aten(node) and schema(node.target).is_mutable:  # type: ignore[arg-type]
        return "writes to its input"
    return None
