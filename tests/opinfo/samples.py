"""The listed operators, and a seeded choice of their samples with PyTorch's answers."""

import itertools
import math
import random
import warnings
import zlib
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from opinfo.lists import HARD_VARIANTS, VARIANTS, Request

# The answers come from the CPU, so this import need not start CUDA and probe the GPU.
with mock.patch("torch.cuda.is_available", lambda: False):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

OPERATORS = {op.full_name: op for op in op_db}
_SIGNED = (math.inf, 0.0, 1e-20, 1e-6, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 20.0, 100.0, 1e20)
_EXTREMES = [math.nan, *_SIGNED, *(-number for number in _SIGNED)]
_WIDE = [0, 1, -1, 2, -7, 32, 63, 18542495, -18542495, 2**31 - 1, 2**31, 2**40 + 1, -(2**40) - 1, 2**62 + 3, -(2**62)]
_MAX_ELEMENTS = 1 << 16


def dtype_of(request):
    """`None` if the operator has none of the variant's types."""
    supported = OPERATORS[request.operator].supported_dtypes("cpu")
    return next((getattr(torch, name) for name in VARIANTS[request.variant] if getattr(torch, name) in supported), None)


@dataclass(eq=False)
class Case:
    """One sample. `feeds` has its tensors, and for a dynamic case smaller ones too. `wanted` runs parallel."""

    request: Request
    index: int
    leaves: list
    structure: object
    feeds: list = field(default_factory=list)
    wanted: list = field(default_factory=list)

    def __post_init__(self):
        self.feeds = [[leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in self.tensors]]

    @property
    def tensors(self):
        return list(filter(torch.is_tensor, self.leaves))

    @property
    def is_elementwise(self):
        return isinstance(OPERATORS[self.request.operator], UnaryUfuncInfo | BinaryUfuncInfo)

    @property
    def input_count(self):
        """The tensors after these are the model's weights."""
        return min(1, len(self.feeds[0])) if "weights" in self.request.flags else len(self.feeds[0])

    def call(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        first, args, kwargs = self.structure.unflatten(leaves)
        return pytree.tree_leaves(OPERATORS[self.request.operator].op(first, *args, **kwargs))

    def answer(self, tensors):
        """`None` if PyTorch rejects the tensors."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.call([tensor.clone() for tensor in tensors])
        except Exception:
            return None

    def __str__(self):
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = self.structure.unflatten(shown)
        arguments = ", ".join([*map(str, (first, *args)), *(f"{name}={item}" for name, item in kwargs.items())])
        return f"#{self.index} ({arguments})".replace("'", "")


def cases(request):
    if request.operator not in OPERATORS or not dtype_of(request):
        return []
    op, seed = OPERATORS[request.operator], zlib.crc32(f"{request.operator} {request.variant}".encode())
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    found = []
    with warnings.catch_warnings(action="ignore"):
        for index, sample in enumerate(op.sample_inputs_func(op, "cpu", dtype_of(request), False)):
            leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
            if all(x.layout == torch.strided and x.numel() <= _MAX_ELEMENTS for x in filter(torch.is_tensor, leaves)):
                found.append(Case(request, index, leaves, structure))
    random.shuffle(found)
    found.sort(key=_is_degenerate)
    vary = ({"dynamic": _add_smaller_feed} | dict.fromkeys(HARD_VARIANTS, _make_extreme)).get(request.variant)
    usable = (case for case in found if (not vary or vary(case)) and _add_answers(case))
    return list(itertools.islice(usable, request.start, request.stop))


def _is_degenerate(case):
    """Scalars and empty tensors come last, so that a few samples say the most."""
    tensors = case.tensors
    return any(x.numel() == 0 for x in tensors), not tensors or tensors[0].numel() < 2


def _add_answers(case):
    case.wanted = [case.answer(feed) for feed in case.feeds]
    return None not in case.wanted


def _add_smaller_feed(case):
    """Axes of one size shrink together, wherever PyTorch still takes the sample."""
    whole, count = case.feeds[0], case.input_count
    smaller = whole
    for size in sorted({size for tensor in whole[:count] for size in tensor.shape if size > 2}):
        cuts = [[slice(max(2, size - 2) if n == size else None) for n in tensor.shape] for tensor in whole[:count]]
        trial = [tensor[tuple(cut)].contiguous() for tensor, cut in zip(smaller, cuts, strict=False)] + whole[count:]
        smaller = smaller if case.answer(trial) is None else trial
    case.feeds.append(smaller)
    return smaller is not whole


def _make_extreme(case):
    """Elementwise operators get every pair of hard numbers. The others get ties and a few hard numbers."""
    feed, dtype = case.feeds[0], dtype_of(case.request)
    if not feed or feed[0].dtype != dtype or feed[0].numel() < 2:
        return False
    hard = torch.tensor(_EXTREMES if dtype.is_floating_point else _WIDE, dtype=dtype)
    if case.is_elementwise and len(feed) <= 2:
        op = OPERATORS[case.request.operator]
        no_zero = not dtype.is_floating_point and getattr(op, "rhs_make_tensor_kwargs", {}).get("exclude_zero")
        operands = [hard[:, None], hard[hard != 0] if no_zero else hard]
        feed[:] = [operand.to(old.dtype).clone() for operand, old in zip(operands, feed, strict=False)]
        case.leaves = [feed[len(list(filter(torch.is_tensor, case.leaves[:n])))] if torch.is_tensor(leaf) else leaf
                       for n, leaf in enumerate(case.leaves)]  # fmt: skip
    elif dtype.is_floating_point:
        flat = feed[0].round_().view(-1)
        places = torch.randperm(len(flat))[: min(3, len(flat) // 2)]
        flat[places] = torch.tensor([math.nan, -math.inf, math.inf], dtype=dtype)[: len(places)]
    else:
        feed[0] += (2**40 + 1) * feed[0].sign()
    return True
