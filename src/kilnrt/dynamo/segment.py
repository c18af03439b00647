"""One of Dynamo's graphs, read as a model that `kilnrt.compile` can take."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx, nn

from kilnrt import torch_private
from kilnrt.core.errors import CaptureError
from kilnrt.core.inputs import Dim, Input
from kilnrt.dynamo.results import Results, fake, tensors_of

Ranges = Mapping[str, tuple[int, int]]


class Segment:
    """Dynamo passes everything as an argument. `weights`, `inputs` and `numbers` hold the positions of each kind.

    `dims` gives the position and axis at which each varying size is first seen, by its expression.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        nodes = list(module.graph.nodes)
        _refuse_unsuitable(nodes, examples)
        self.placeholders = placeholders = module.graph.find_nodes(op="placeholder")
        tensors = [i for i, node in enumerate(placeholders) if tensors_of(node) and not _holds_number(node)]
        self.weights = [i for i in tensors if _is_weight(placeholders[i], examples[i])]
        self.inputs = sorted(set(tensors) - set(self.weights))
        self.dims: dict[str, tuple[int, int]] = {}
        self._bounds: dict[str, tuple[Any, Any]] = {}
        self._marked: dict[str, tuple[int | None, int | None]] = {}
        self._shapes = {i: list(map(str, fake(placeholders[i]).shape)) for i in self.inputs}
        for position in self.inputs:
            marked = torch_private.marked_ranges(examples[position])
            for axis, size in enumerate(fake(placeholders[position]).shape):
                if _varies(size):
                    self.dims.setdefault(str(size), (position, axis))
                    self._bounds[str(size)] = torch_private.size_bounds(size)
                    self._marked |= {str(size): marked[axis]} if axis in marked else {}
        others = {i: node for i, node in enumerate(placeholders) if i not in tensors and node.users}
        self.sizes = {i: self.dims[str(fake(n))] for i, n in others.items() if str(fake(n)) in self.dims}
        self.numbers = [i for i in others if i not in self.sizes]
        self.results = Results(placeholders, nodes[-1].args[0])
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.graph_copy(module.graph, copies)
        if any(node.target in ("view", "view_as") for node in nodes):
            for position in self.inputs:
                _restore_order(copies[placeholders[position]], examples[position])
        graph.output(tuple(copies[node] for node in self.results.computed))
        self.core = fx.GraphModule(module, graph)
        devices = (tensor.device for node in nodes for tensor in tensors_of(node))
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self.autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        self._has_indices = any(map(_may_hold_indices, nodes))

    def numbers_in(self, args: Sequence[Any]) -> list[Any]:
        return [args[i].item() if isinstance(args[i], torch.Tensor) else args[i] for i in self.numbers]

    def ranges_around(self, seen: Ranges) -> Ranges:
        """Verification runs the ends of a range, and on a GPU an index out of bounds ends the process.

        So where there are indices, a range has only sizes between those that the user ran or declared.
        """
        ranges = {}
        for name, (low, high) in seen.items():
            (lowest, highest), (first, last) = self._bounds[name], self._marked.get(name, (None, None))
            first = first or (low if self._has_indices else 0)
            last = last or (high if self._has_indices else max(2 * high, 16))
            ranges[name] = min(low, int(max(first, lowest))), max(high, int(min(last, highest)))
        return ranges

    def described(self, args: Sequence[Any], ranges: Ranges) -> list[Input]:
        """The inputs of a call as examples. Sizes without a range are fixed."""
        inputs = []
        for position in self.inputs:
            tensor = args[position]
            shape = [
                Dim(name, min=ranges[name][0], opt=size, max=ranges[name][1]) if name in ranges else size
                for name, size in zip(self._shapes[position], tensor.shape, strict=True)
            ]
            # Nothing says what such an input indexes, so synthetic data keeps to the safest values.
            is_index = _is_index(tensor) and bool(((tensor < 0) | (tensor > 1)).any())
            inputs.append(Input(shape, example=tensor, values=(0, 2) if is_index else None))
        return inputs


class Bound(nn.Module):
    """A segment with the weights and numbers of one call, so that it takes tensors alone."""

    def __init__(self, segment: Segment, args: Sequence[Any]) -> None:
        super().__init__()
        self.core, self._segment = segment.core, lambda: segment  # Export must not look inside the segment.
        self.weights = nn.ParameterList(nn.Parameter(_own(args[i]), requires_grad=False) for i in segment.weights)
        self._numbers = segment.numbers_in(args)

    def forward(self, *tensors: torch.Tensor) -> Any:
        segment = self._segment()
        given: dict[int, Any] = dict(zip((*segment.inputs, *segment.weights), (*tensors, *self.weights), strict=True))
        given |= {i: given[position].shape[axis] for i, (position, axis) in segment.sizes.items()}
        for i, number in zip(segment.numbers, self._numbers, strict=True):
            given[i] = SimpleNamespace(item=lambda n=number: n) if tensors_of(segment.placeholders[i]) else number
        args = map(given.get, range(len(segment.placeholders)))
        if not segment.autocast:
            return self.core.forward(*args)
        with torch.autocast(segment.device.type, segment.autocast):
            return self.core.forward(*args)


def _refuse_unsuitable(nodes: Sequence[fx.Node], examples: Sequence[Any]) -> None:
    calls = [node for node in nodes if node.op != "placeholder"]
    given = {id(fake(node)) for node in nodes if node.op == "placeholder" and not _is_written(node)}
    if any(t.grad_fn is not None and id(t) not in given for node in calls for t in tensors_of(node)):
        raise CaptureError("It needs gradients, and kilnrt compiles for inference. Call it under torch.no_grad().")
    modes = [node.args[0] for node in calls if node.target is torch_private.SET_GRAD_ENABLED]
    names = [str(getattr(n.target, "__name__", n.target)) for n in calls if n.target != torch_private.SET_GRAD_ENABLED]
    leaves_mode = modes and modes[-1] != torch.is_grad_enabled()
    if leaves_mode or any(name.lstrip("_").startswith(("set_", "manual_seed")) for name in names):
        raise CaptureError("It changes one of torch's settings.")
    for example in examples:
        is_plain = type(example) in (torch.Tensor, nn.Parameter) and example.layout == torch.strided
        if not is_plain and not isinstance(example, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise CaptureError(f"It takes a {type(example).__name__} that is no plain, dense tensor.")
    if any(tensor.layout != torch.strided for node in calls for tensor in tensors_of(node)):
        raise CaptureError("It makes a sparse or nested tensor.")


def _restore_order(placeholder: fx.Node, example: torch.Tensor) -> None:
    """Inputs are captured as contiguous, but a `view` may need the permuted layout that the graph was given."""
    order = sorted(range(example.ndim), key=lambda axis: -example.stride()[axis])
    if example.is_contiguous() or _is_written(placeholder) or not placeholder.users:
        return
    graph, users = placeholder.graph, list(placeholder.users)
    with graph.inserting_before(min(users)):
        dense = graph.call_method("contiguous", (graph.call_method("permute", (placeholder, order)),))
        restored = graph.call_method("permute", (dense, [order.index(axis) for axis in range(example.ndim)]))
    for user in users:
        user.replace_input_with(placeholder, restored)


def _own(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone() if weight.is_inference() else weight.detach()


def _varies(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not torch_private.sympy_expr(size).is_Number


def _is_written(node: fx.Node) -> bool:
    return any(map(torch_private.was_written, tensors_of(node)))


def _is_weight(node: fx.Node, example: Any) -> bool:
    held = isinstance(example, nn.Parameter) or torch_private.is_module_tensor(node)
    return held and not _is_written(node) and not any(map(_varies, fake(node).shape))


def _holds_number(node: fx.Node) -> bool:
    """Dynamo passes a float that varies as a tensor, which the graph only calls `item` on."""
    return fake(node).is_cpu and bool(node.users) and all(user.target == "item" for user in node.users)


def _is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _may_hold_indices(node: fx.Node) -> bool:
    index = node.args[1] if node.target in (operator.getitem, operator.setitem) else ()
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list | tuple) for part in parts) or any(map(_is_index, tensors_of(node)))
