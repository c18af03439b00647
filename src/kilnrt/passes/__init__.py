"""Rewrites from graph to graph, in the order in which they run."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from kilnrt.core.errors import KilnError
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten
from kilnrt.ir.verifier import result_types, verify
from kilnrt.passes.activations import raise_activations
from kilnrt.passes.affine import absorb_affine
from kilnrt.passes.assignments import raise_assignments
from kilnrt.passes.attention import simplify_attention
from kilnrt.passes.batch_norm import fold_batch_norms
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.constants import fold_constants
from kilnrt.passes.duplicates import merge_duplicates
from kilnrt.passes.masking import unmask
from kilnrt.passes.norms import raise_norms
from kilnrt.passes.precision import set_precision
from kilnrt.passes.projections import merge_projections
from kilnrt.passes.selection import Selector
from kilnrt.passes.spelled_attention import raise_attention

# Back ends rely on one spelling of each op and on folded constants, and the precision is the user's own choice.
_REQUIRED = (canonicalize, fold_constants, "products_with_folded_weights", "set_precision")


def optimize(
    graph: Graph, precision: torch.dtype | None, fp32_ops: Selector, pinned: Selector, disabled: Collection[str] = ()
) -> None:
    """`precision` is `None` to keep the model's types. Nodes that either selector names stay whole."""
    keep = fp32_ops | pinned
    passes: dict[str, Callable[[Graph], None]] = {
        "canonicalize": canonicalize,
        "merge_duplicates": merge_duplicates,
        "fold_constants": fold_constants,
        "raise_assignments": partial(raise_assignments, keep=keep),
        "unmask": partial(unmask, keep=keep),
        "raise_activations": partial(raise_activations, keep=keep),
        "raise_norms": partial(raise_norms, keep=keep),
        "raise_attention": partial(raise_attention, keep=keep),
        "simplify_attention": simplify_attention,
        "products_with_folded_weights": lambda graph: canonicalize(graph, graph.calls(aten.matmul.default)),
        "absorb_affine": partial(absorb_affine, keep=keep),
        "fold_reshaped_weights": fold_constants,
        "fold_batch_norms": partial(fold_batch_norms, keep=keep),
        "merge_projections": partial(merge_projections, keep=keep),
        "fold_derived_weights": fold_constants,
        "set_precision": partial(set_precision, precision=precision, fp32_ops=fp32_ops),
        "fold_cast_weights": fold_constants,
    }
    optional = [name for name, rewrite in passes.items() if name not in _REQUIRED and rewrite not in _REQUIRED]
    if unknown := [name for name in disabled if name not in optional]:
        raise KilnError(f"There is no pass {unknown[0]!r} to disable. The optional ones are {', '.join(optional)}.")
    results = result_types(graph)
    for name, rewrite in passes.items():
        if name in disabled:
            continue
        rewrite(graph)
        graph.prune()
        verify(graph, results, name)
