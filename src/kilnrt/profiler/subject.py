"""An uncompiled model with its inputs, as a call that can be repeated and that leaves no trace."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from kilnrt.core.errors import blaming_inputs
from kilnrt.frontends.attributes import Attributes
from kilnrt.frontends.capture import capture
from kilnrt.frontends.source import Source
from kilnrt.planner.synthetic import choose_fills, generate
from kilnrt.profiler.trace import Marker
from kilnrt.reports.profile_rows import ROOT


class ModulePath(str):
    """The label of a module's range."""

    def __str__(self) -> str:
        return self[:] or ROOT


class _State:
    """A module that gets a new buffer also gets its attributes back, since one may say what that buffer holds.

    Any other keeps what it has cached, or each timed call would fill that again.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, Attributes([module])
        self._buffers = self._present()

    def _present(self) -> dict[str, int]:
        """By identity, which holds since `_attributes` keeps the first ones alive."""
        return {name: id(b) for name, b in self._module.named_buffers(recurse=False, remove_duplicate=False)}

    def restore(self) -> None:
        if self._present() != self._buffers:
            self._attributes.restore()


class Subject:
    """On another device than the model's own, a copy of the model runs."""

    def __init__(self, source: Source, device: torch.device) -> None:
        self.device, self._arguments = device, source.arguments
        self.module = source.module if device == source.device else copy.deepcopy(source.module).to(device)
        given = zip(_examples(source), source.arguments.signature.inputs, strict=True)
        self._inputs = [tensor.to("cpu" if spec.on_host else device, copy=True) for tensor, spec in given]
        self._states = list(map(_State, self.module.modules()))
        held = [b for b in self.module.buffers() if not nn.parameter.is_lazy(b) and b.layout == torch.strided]
        self._before = [(tensor, tensor.clone()) for tensor in (*self._inputs, *held)]

    def __call__(self) -> Any:
        return self._arguments.call(self.module, self._inputs)

    def reset(self) -> None:
        for state in self._states:
            state.restore()
        for tensor, before in self._before:
            tensor.copy_(before)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Runs the model once, which shows what it writes to."""
        with torch.no_grad(), undisturbed(self.device):
            try:
                try:
                    with blaming_inputs():
                        self()
                finally:
                    self._before = [pair for pair in self._before if not _same(*pair)]
                    self.reset()
                yield
            finally:
                self.reset()

    @contextmanager
    def marked(self, marker: Marker) -> Iterator[Callable[[], None]]:
        """Gives a call with a range around each module. No hook sees a model that has its own `__call__`.

        The hooks are global, because some of torch's layers leave their fast path if they have their own.
        """
        paths = {id(module): ModulePath(path) for path, module in self.module.named_modules() if path}
        thread = threading.get_ident()

        def enter(module: nn.Module, _: Any) -> None:
            if id(module) in paths and threading.get_ident() == thread:
                marker.push(paths[id(module)])

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in paths and threading.get_ident() == thread:
                marker.pop()

        def call() -> None:
            with marker.range(ModulePath("")):
                self()

        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
            yield call


@contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Makes the device current, and puts the random generators back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu), torch.cuda.device(device) if on_gpu else nullcontext():
        yield


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _examples(source: Source) -> list[torch.Tensor]:
    """Where only a shape was given, the graph tells which data is valid."""
    given = source.arguments
    if all(example is not None for example in given.examples):
        return list(given.examples)  # type: ignore[arg-type]
    graph = capture(source)
    named = graph.signature.named(graph.signature.corner("opt"))
    for spec, example in zip(graph.signature.inputs, given.examples, strict=True):
        shape = () if example is None else example.shape
        named |= {name: size for name, size in zip(spec.shape, shape, strict=False) if isinstance(name, str)}
    made = generate(graph.signature, choose_fills(graph, given.examples, given.values), tuple(named.values()), 0)
    return [new if example is None else example for example, new in zip(given.examples, made, strict=False)]
