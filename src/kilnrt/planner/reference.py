"""Runs the source at the sizes that matter, to learn the answers that every program must give."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from kilnrt import torch_private
from kilnrt.core import sizes as size_math
from kilnrt.core.errors import CaptureError, InputError, summary
from kilnrt.core.signature import Signature, Sizes
from kilnrt.core.tolerances import QUANTIZED
from kilnrt.frontends.source import Source
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name, is_random
from kilnrt.ir.symbolic import points
from kilnrt.planner.accuracy import Expected, coarsest_precision, exact_results
from kilnrt.planner.checks import Check, Checks, same_draws
from kilnrt.planner.synthetic import choose_fills, generate

_MAX_LISTED = 1 << 14
_CORNERS = {"opt": "usual", "min": "smallest", "max": "largest"}


class Reference:
    def __init__(self, source: Source, graph: Graph, device: torch.device) -> None:
        self._source, self._graph, self._device = source, graph, device
        given = source.arguments
        self.checks = Checks(
            graph.signature,
            source.name,
            coarsest_precision(graph, dtype_name(source.dtype), "cuda" in (device.type, source.device.type)),
            choose_fills(graph, given.examples, given.values),
            exact_results(graph),
            [],
            any(map(is_random, graph.calls())),
            source.advice,
        )
        self.notes: list[str] = []

    def collect(self, graph_runner: Callable[[], Any]) -> Checks:
        """`graph_runner` builds the graph in PyTorch. It is needed only if the capture made assumptions."""
        extra = self._settle_conditions(cache(graph_runner))
        signature, checks = self._graph.signature, self.checks.checks
        usual = signature.corner("opt")
        example = self._example()
        for seed in (0, 1)[: 1 if example and example.sizes == usual else 2]:  # Two, to expose a stale result.
            try:
                checks.append(self._synthetic(usual, seed))
            except CaptureError as error:
                if example is None or signature.dims:
                    raise
                self.notes.append(f"Only the example was checked. {error}")
        checks += [example] if example else []
        edges = [signature.corner("min"), signature.corner("max"), *_small_sizes(signature), *extra]
        checks += [self._synthetic(sizes, 0) for sizes in dict.fromkeys(edges) if sizes != usual]
        return self.checks

    def _settle_conditions(self, graph_runner: Callable[[], Any]) -> list[Sizes]:
        """Tests each assumption of the capture where it fails, and drops those that the graph does not need.

        torch records both the model's branches and its own, such as whether a size of 1 broadcasts.
        """
        signature, tested, kept, binding = self._graph.signature, [], [], []
        for condition in signature.conditions:
            failing = _failing_sizes(signature, condition)
            if (
                failing
                and not self._is_beyond_testing(condition)
                and all(self._agrees(graph_runner, sizes) for sizes in failing)
            ):
                tested += failing
            else:
                kept.append(condition)
                binding += [condition] * bool(failing)
        self.notes += [f"Calls are refused unless {text}." for text in _in_words(signature, binding)]
        signature = self.checks.signature = self._graph.signature = replace(signature, conditions=tuple(kept))
        for corner, adjective in _CORNERS.items():
            if (broken := signature.broken_condition(signature.corner(corner))) is not None:
                raise CaptureError(
                    f"The model's code holds only where {size_math.text(broken)}, which the {adjective} sizes "
                    f"({signature.sizes_text(signature.corner(corner))}) do not meet. Narrow the range, or "
                    "compile the other sizes separately."
                )
        return [sizes for sizes in tested if signature.broken_condition(sizes) is None]

    def _is_beyond_testing(self, condition: size_math.Expr) -> bool:
        """A dim that the code fixed may have chosen any path, and an exported source shares its graph's mistakes."""
        fixes_a_dim = condition[0] == "==" and isinstance(condition[1], str) and isinstance(condition[2], int)
        return fixes_a_dim or condition in self._source.arguments.signature.conditions

    def _agrees(self, graph_runner: Callable[[], Any], sizes: Sizes) -> bool:
        try:
            self.checks.verify(self._synthetic(sizes, 0), graph_runner().run, self._device)
        except Exception:
            return False
        return True

    def _example(self) -> Check | None:
        signature, examples = self._graph.signature, self._source.arguments.examples
        if all(example is None for example in examples):
            return None
        named = signature.named(signature.corner("opt"))
        for spec, example in zip(signature.inputs, examples, strict=True):
            shape = () if example is None else example.shape
            named |= {name: size for name, size in zip(spec.shape, shape, strict=False) if isinstance(name, str)}
            held = () if example is None or spec.holds is None else example.reshape(-1).tolist()
            named |= {name: n for name, n in zip(spec.holds or (), held, strict=False) if isinstance(name, str)}
        made = cache(partial(generate, signature, self.checks.fills, tuple(named.values()), 2))
        tensors = [made()[index] if example is None else example for index, example in enumerate(examples)]
        tensors += self._source.state.values()
        try:
            sizes = signature.resolve(((t.shape, dtype_name(t.dtype)) for t in tensors), tensors)
        except InputError as error:
            raise InputError(f"An example does not fit its own Input. {error}") from None
        return self._check(sizes, None, lambda: tensors, "the example")

    def _synthetic(self, sizes: Sizes, seed: int) -> Check:
        signature = self._graph.signature
        inputs = partial(generate, signature, self.checks.fills, sizes, seed)
        return self._check(sizes, seed, inputs, f"synthetic data at {signature.sizes_text(sizes) or 'its shapes'}")

    def _check(self, sizes: Sizes, seed: int | None, inputs: Callable[[], Any], what: str) -> Check:
        advice = "" if seed is None else " Narrow the sizes, or say which data is valid: Input(..., values=(0, 10))."
        try:
            expected = list(map(Expected.of, self._run(inputs)))
        except Exception as error:
            raise CaptureError(
                f"The model fails or changes its result's form on {what} ({summary(error)}).{advice}"
            ) from error
        if any(torch_private.is_fake(item.values) for item in expected):
            raise CaptureError(
                "The model kept a tensor of the trace in a cache outside of its modules. In a new process, call the "
                "model once before compiling it, so that the cache holds real tensors."
            )
        if not all(item.is_informative for item in expected):
            raise CaptureError(f"The model returns only NaN on {what}, so nothing can be checked.{advice}")
        return Check(sizes, seed, inputs, expected, cache(partial(self._losses, inputs, expected)))

    def _run(self, inputs: Callable[[], Any], *settings: Any) -> list[Any]:
        draws_on = self._device if self.checks.draws_random else None
        with same_draws(self.checks.draws_random):
            return self._source.run(self._graph.signature, inputs(), *settings, draws_on=draws_on)  # type: ignore[misc]

    def _losses(self, inputs: Callable[[], Any], expected: list[Expected]) -> list[float]:
        """What the source loses at the program's precision, against itself in a wider type."""
        narrow = getattr(torch, self.checks.precision.replace("tf32", "float32").replace(QUANTIZED, "float16"))
        wide = torch.float64 if narrow.itemsize > 2 else torch.float32
        for device in dict.fromkeys((self._device, self._source.device)):
            try:
                if narrow == self._source.dtype:
                    expected = list(map(Expected.of, self._run(inputs, wide, device)))
                return [e.error(result) for e, result in zip(expected, self._run(inputs, narrow, device), strict=True)]
            except Exception:  # The model's code names a type or a device of its own.
                continue
        return [0.0] * len(expected)


def _in_words(signature: Signature, conditions: list[size_math.Expr]) -> Iterator[str]:
    """Several conditions on one dim become the sizes that meet them all."""
    for dim in signature.dims:
        own = [condition for condition in conditions if size_math.dims_in(condition) == {dim.name}]
        if len(own) > 1 and dim.max - dim.min <= _MAX_LISTED:
            conditions = [condition for condition in conditions if condition not in own]
            met = [n for n in range(dim.min, dim.max + 1) if all(size_math.holds(c, {dim.name: n}) for c in own)]
            runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(met), lambda pair: pair[1] - pair[0])]
            listed = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
            yield f"{dim.name} is in {', '.join([*listed[:3], '...', listed[-1]] if len(listed) > 6 else listed)}"
    yield from map(size_math.text, conditions)


def _small_sizes(signature: Signature) -> list[Sizes]:
    """Each dim at 1 while the others are as usual. Export takes every size to be at least 2, without a word.

    Dims of the same range move together: they are probably meant to be equal, as ids and their mask are.
    """
    ranges = [(dim.min, dim.opt, dim.max) for dim in signature.dims]
    found = [tuple(1 if other == own else other[1] for other in ranges) for own in ranges if own[0] <= 1]
    return [sizes for sizes in found if signature.broken_condition(sizes) is None]


def _failing_sizes(signature: Signature, condition: size_math.Expr) -> list[Sizes]:
    """The smallest and the largest sizes at which a condition fails."""
    usual = signature.named(signature.corner("opt"))
    used = signature.dims_in(condition)
    failing = [tuple((usual | point).values()) for point in points(used) if not size_math.holds(condition, point)]
    return list(dict.fromkeys([min(failing), max(failing)])) if failing else []
