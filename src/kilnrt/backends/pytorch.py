"""The two back ends that are PyTorch itself: eager, and Inductor through `torch.compile`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch
from torch import fx

from kilnrt import torch_private
from kilnrt.backends.base import NO_TF32, Backend, Saved, Target
from kilnrt.core.signature import Sizes
from kilnrt.ir import serialize
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, is_weight, value
from kilnrt.ir.outline import outline
from kilnrt.ir.region import Region
from kilnrt.runtime.outline import Op

_changing_warnings = threading.RLock()  # `catch_warnings` swaps a list that all threads share.


class TorchStep:
    outline: tuple[Op, ...] = ()

    def __init__(self, module: fx.GraphModule, compiled: bool, device: torch.device, on_host: list[str]) -> None:
        self.module, self._device, self._on_host = module, device, on_host
        self.compiled = compiled
        self._call = torch.compile(module.forward) if compiled else module.forward

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        # The graph's types are settled, so a caller's autocast must not change them.
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            if not self.compiled:
                return list(self._call(*inputs, *sizes))
            # Another layout would compile the step again.
            inputs = [item.contiguous() if isinstance(item, torch.Tensor) else item for item in inputs]
            with _changing_warnings, warnings.catch_warnings(action="ignore"):
                return list(self._call(*inputs, *sizes))

    def reserve(self, sizes: Sizes) -> None:
        pass

    def twin(self) -> TorchStep:
        return self

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        nodes = serialize.encode(self.module.graph.nodes, self._device)
        return {"nodes": nodes, "on_host": self._on_host, "outline": msgspec.to_builtins(self.outline)}, {}


class TorchBackend(Backend):
    """Inductor's own artifacts are pickles, so a file holds its graph alone and loading compiles that."""

    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled

    def refusal(self, graph: Graph, node: fx.Node) -> str | None:
        return None

    def build(self, region: Region, target: Target) -> TorchStep:
        graph, extracted = region.graph, region.extract()
        _move(extracted, graph.device, target.arrays.device)
        # One setting holds for a whole graph, so a transformer's only convolution is exact too.
        is_exact = target.device.type != "cpu" and not graph.allows_tf32()
        for node in extracted.find_nodes(op="call_function", target=aten.convolution.default):
            if NO_TF32 in node.meta or (is_exact and value(node).dtype == torch.float32):
                node.target, node.args = torch_private.CONVOLUTION_WITH_FLAGS, (*node.args, False, False, True, False)
        on_host = [str(n.target) for n in extracted.nodes if is_weight(n) and value(n).device != graph.device]
        step = self._step(extracted, on_host, graph.weights.host, target)
        step.outline = outline(region)
        return step

    def restore(self, saved: Saved, target: Target) -> TorchStep:
        graph = serialize.decode(saved.settings["nodes"], target.arrays.device)
        step = self._step(graph, saved.settings["on_host"], saved.weight, target)
        step.outline = msgspec.convert(saved.settings["outline"], tuple[Op, ...])
        return step

    def _step(self, graph: fx.Graph, on_host: list[str], host: Callable[[str], Any], target: Target) -> TorchStep:
        device, weights = target.arrays.device, {}
        for node in graph.nodes:
            node.meta = {"body": node.meta["body"]} if "body" in node.meta else {}
        for node in filter(is_weight, graph.nodes):
            name = str(node.target)
            if name not in target.shared:
                tensor = host(name).to("cpu" if name in on_host else device)
                if tensor.is_cuda and tensor.ndim == 4 and all(_is_filter_of(user, node) for user in node.users):
                    tensor = tensor.to(memory_format=torch.channels_last)  # cuDNN follows the filter's layout.
                target.shared[name] = torch.nn.Parameter(tensor, requires_grad=False)
            weights[name] = target.shared[name]
        return TorchStep(serialize.to_module(graph, weights), self._compiled, device, on_host)


def evaluate(region: Region, values: Mapping[fx.Node, Any], sizes: Sizes, target: Target) -> list[Any]:
    """Run a region once, in eager PyTorch. `values` holds its inputs."""
    return TorchBackend(compiled=False).build(region, target).run([values[node] for node in region.inputs], sizes)


def _is_filter_of(user: fx.Node, weight: fx.Node) -> bool:
    return is_op(user, aten.convolution.default) and user.args[1] is weight


def _move(graph: fx.Graph, source: torch.device, target: torch.device) -> None:
    """Make the ops that name the source's device name the target."""

    def moved(item: Any) -> Any:
        return target if isinstance(item, torch.device) and item.type == source.type else item

    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
        if "body" in node.meta:
            body = fx.Graph()
            body.output(body.graph_copy(node.meta["body"], {}))
            _move(body, source, target)
            node.meta["body"] = body
