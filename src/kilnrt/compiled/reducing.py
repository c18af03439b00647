"""Cuts a model down to a few layers that still fail to compile, for a bug report."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.compiled.compiling import compile_prepared, prepare
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError, KilnError, VerificationError
from kilnrt.core.events import Events
from kilnrt.core.files import atomic_write
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, is_computed
from kilnrt.ir.tensors import to_numpy
from kilnrt.planner.narrow import fewest
from kilnrt.planner.probe import operations, part


def write_minimal(
    path: Path,
    graph: Graph,
    last: Node | None,
    values: Mapping[Node, Any],
    device: Device,
    options: Options,
    events: Events,
) -> str:
    """Writes layers of the source up to `last`, and their inputs beside them. Returns a sentence on how that went."""
    options = replace(options, repair=False, fp32_ops=(), torch_executed_ops=(), time_budget=None, min_block_size=1)
    cpu = Target(Device("cpu"), options, Events())

    def cut(nodes: Sequence[Node]) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        region = part(graph, "eager", nodes)
        module = TorchBackend(compiled=False).build(region, cpu).module
        return module, tuple(values[node].cpu() for node in region.inputs)

    def fails(nodes: Sequence[Node]) -> bool:
        try:
            module, inputs = cut(nodes)
            prepared = prepare(module, inputs, None, device, options, Events())
        except (KeyError, KilnError):  # These layers take a number, or a size that depends on data.
            return False
        try:
            compile_prepared(prepared, options, Events(), time.perf_counter())
        except (BuildError, VerificationError):
            return True
        return False

    with events.stage("reduce"):
        nodes = operations(filter(is_computed, graph.calls() if last is None else ancestors([last])))
        if not fails(nodes):
            return (
                "No minimal model was written, because these layers are right when they are compiled anew. "
                "The file was probably built from other weights or other code."
            )
        run = fewest(nodes, fails)
    module, inputs = cut(run)
    with atomic_write(path) as file:
        torch.export.save(torch.export.export(module, inputs), file)
    with atomic_write(data := path.with_suffix(".npz")) as file:
        np.savez(file, *map(to_numpy, inputs))
    precision = f" --precision {options.precision}" if options.precision else ""
    command = shlex.join(["kilnrt", "build", str(path), "--data", str(data), "--backends", ",".join(options.backends)])
    return f"Wrote {len(run)} op(s) with their weights and inputs. They fail with: {command}{precision} --no-repair"
