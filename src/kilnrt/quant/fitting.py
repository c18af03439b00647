"""The checks for a graph whose precision differs from the one that they were collected for."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from kilnrt.backends.base import Target
from kilnrt.core.errors import VerificationError
from kilnrt.core.tolerances import QUANTIZED
from kilnrt.ir.graph import Graph
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected, coarsest_precision
from kilnrt.planner.checks import Check, Checks, same_draws
from kilnrt.quant.rewrite import nudged
from kilnrt.quant.simulation import Run, whole


def verify_graph(graph: Graph, checks: Checks, target: Target) -> None:
    """Before a quantised graph becomes the reference, which would hide a fault of the capture.

    No program is made of this graph here, so what TF32 may change does not count.
    """
    run = whole(graph, target).run
    if checks.precision == "float32" and target.device.type != "cpu":
        checks = replace(checks, precision="tf32")
    try:
        for check in checks.checks:
            checks.verify(check, run, target.arrays.device)
    except VerificationError as error:
        raise VerificationError(f"Even before quantising, the graph differs from the model: {error}.") from None


def answered_by(graph: Graph, checks: Checks, target: Target) -> Checks:
    run = whole(graph, target).run
    own = [replace(c, expected=list(map(Expected.of, _answers(run, c, checks, target)))) for c in checks.checks]
    kind = "quantised" if graph.calls(QUANTIZE) else "unquantised"
    return replace(checks, reference=f"the {kind} graph of {checks.reference}", checks=own)


def with_losses_of(graph: Graph, checks: Checks, target: Target) -> Checks:
    """A program's tolerance follows what rounding does to its graph in PyTorch.

    In a quantised one, a value near the middle of two steps falls either way, and the layers after it spread that.
    """
    run = whole(nudged(graph), target).run

    def fitted(check: Check) -> Check:
        results = _answers(run, check, checks, target)
        errors = [check.expected[index].error(result) for index, result in enumerate(results)]
        return replace(check, losses=partial(tuple, errors))

    floor = "float32" if checks.precision == QUANTIZED else checks.precision
    precision = coarsest_precision(graph, floor, target.device.type != "cpu")
    return replace(checks, precision=precision, checks=list(map(fitted, checks.checks)))


def _answers(run: Run, check: Check, checks: Checks, target: Target) -> list[Any]:
    with same_draws(checks.draws_random):
        return run(placed(check.inputs(), checks.signature, target.arrays.device), check.sizes)
