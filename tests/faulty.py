"""Back ends for the CPU that go wrong on purpose. They stand in Inductor's place, the one compiled plan there."""

import torch
from torch import fx

from kilnrt.backends.pytorch import TorchBackend
from kilnrt.backends.tensorrt import TensorRTBackend
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.planner import plan


class Faulty(TorchBackend):
    """Eager PyTorch, in which `fault(node, is_stored)` may give a function that spoils the node's result."""

    def __init__(self, fault=lambda node, is_stored: None):
        super().__init__(compiled=False)
        self.fault, self.regions = fault, []

    def build(self, region, target):
        self.regions.append(region)
        stored = {node.name for node in region.outputs}
        spoilers = {node.name: self.fault(node, node.name in stored) for node in region.nodes}
        return self._spoiled(super().build(region, target), spoilers)

    def restore(self, saved, target):
        step = super().restore(saved, target)
        return self._spoiled(step, {node.name: self.fault(node, False) for node in step.module.graph.nodes})

    def _spoiled(self, step, spoilers):
        class Spoiling(fx.Interpreter):
            def run_node(self, node):
                return (spoilers.get(node.name) or (lambda result: result))(super().run_node(node))

        step.run = torch.no_grad()(lambda inputs, sizes: list(Spoiling(step.module).run(*inputs, *sizes)))
        return step


class BuiltByTensorRT(Faulty):
    """Takes what TensorRT takes and builds the real engine. Without a GPU, PyTorch then runs in its place."""

    def refusal(self, graph, node):
        return TensorRTBackend(plan.Options().tensorrt).refusal(graph, node)

    def build(self, region, target):
        step, real = super().build(region, target), TensorRTBackend(target.options.tensorrt)
        build_plan(region, real.library, real.options, target.device, target.events)
        return step


def install(monkeypatch, **backends):
    named = plan.backend_named
    monkeypatch.setattr(plan, "backend_named", lambda name, options: backends.get(name) or named(name, options))
