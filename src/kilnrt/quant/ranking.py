"""Which layers to lower first, and how many of them."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.core.signature import Signature
from kilnrt.ir.costs import multiplications
from kilnrt.ir.nodes import aten, is_op, substituted, usual_size, value
from kilnrt.ir.tensors import placed
from kilnrt.planner.checks import same_draws
from kilnrt.quant.batches import Batch
from kilnrt.quant.loss import worst_error
from kilnrt.quant.simulation import Run

K = TypeVar("K", bound=Hashable)

# A layer with this many times less work than the largest of its kind is timed apart from it.
_SMALL = 8
_ALIGNMENT = 16
# The shares of the layers that are built, while the real program loses more than its simulation.
_RETREATS = (1, 0.85, 0.6, 0.3)


def work_of(product: Node) -> int:
    """Its multiplications at the usual sizes."""
    terms = multiplications(product.target, substituted(product, value)[0], value(product))
    return sum(math.prod(map(usual_size, term)) for term in terms)


def errors_alone(
    plain: Run, changed: Mapping[K, Run], batches: Sequence[Batch], signature: Signature, target: Target
) -> dict[K, float]:
    """How far each of the changes moves the outputs."""
    errors = dict.fromkeys(changed, 0.0)
    with target.events.stage("try each layer", len(batches) * len(changed)) as advance:
        for number, batch in enumerate(batches):
            inputs = placed(batch.tensors, signature, target.arrays.device)
            with same_draws(True):
                wanted = plain(inputs, batch.sizes)
            for done, (key, run) in enumerate(changed.items(), number * len(changed) + 1):
                with same_draws(True):
                    errors[key] += worst_error(wanted, run(inputs, batch.sizes)) / len(batches)
                advance(done)
    return errors


def by_gain(work: Mapping[str, int], errors: Mapping[str, float]) -> list[str]:
    """The least loss for its work first. Independent errors add up in their squares."""
    return sorted(errors, key=lambda name: errors[name] * errors[name] / max(work[name], 1))


def most_that_fit(count: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `count` that fits, if all smaller ones do."""
    return count if not count or fits(count) else bisect.bisect(range(1, count), False, key=lambda n: not fits(n))


def retreating(count: int) -> Iterator[int]:
    return iter(dict.fromkeys(filter(None, (int(count * share) for share in _RETREATS))))


def alike(layers: Iterable[Any], work: Mapping[str, int]) -> list[list[str]]:
    """The names of layers that gain or lose speed together, in groups. The one with the most work comes first."""
    kinds, groups = defaultdict(list), defaultdict(list)
    for layer in layers:
        shape = value(layer.args[1]).shape
        grouped = is_op(layer, aten.convolution.default) and layer.args[8] > 1
        kinds[tuple(shape[2:]), grouped, shape[1] % _ALIGNMENT == 0].append(layer.name)
    for kind, names in kinds.items():
        largest = max(work[name] for name in names)
        for name in names:
            groups[kind, work[name] * _SMALL < largest].append(name)
    return sorted(groups.values(), key=lambda names: -sum(work[name] for name in names))
