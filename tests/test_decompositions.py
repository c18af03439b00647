"""Our decompositions against torch's own kernels, far more densely than OpInfo samples them, and the pass itself."""

import math

import pytest
import torch
from support import Function

import kilnrt
from kilnrt import Dim, Input
from kilnrt.backends.base import Target
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.serialize import to_module
from kilnrt.passes.decompositions import DECOMPOSITIONS
from kilnrt.planner.plan import build_plan, split

COUNT = 4096


def between(low, high):
    return torch.rand(COUNT) * (high - low) + low


def magnitudes(low, high, signed=True):
    return 10 ** between(low, high) * (torch.randint(2, (COUNT,)) * 2 - 1 if signed else 1)


def integers(dtype=torch.int64):
    limits = torch.iinfo(dtype)
    spread = torch.randint(limits.min, limits.max, (COUNT,), dtype=dtype) >> torch.randint(limits.bits, (COUNT,))
    return torch.cat([torch.tensor([limits.min, limits.max, 0, -1]), spread[4:]]).to(dtype)[torch.randperm(COUNT)]


def tied(*shape):
    return torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1, 2, 3])[torch.randint(8, shape)]


def exact_cases():
    pairs = [(magnitudes(-44, 38), magnitudes(-44, 38)), (between(-99, 99), between(-3, 3))]
    halves = magnitudes(-7, 4.8).half(), magnitudes(-7, 4.8).half()
    shifts, small = torch.randint(-2, 70, (COUNT,)), torch.randint(-3, 4, (COUNT,)).int()
    edges, distinct = tied(33).sort()[0], torch.randperm(60000).view(2, -1).float()
    return {
        "fmod": (torch.fmod, *map(torch.cat, zip(*pairs, strict=True))),
        "fmod_half": (torch.fmod, *halves),
        "remainder": (torch.remainder, *pairs[1]),
        "remainder_of_a_number": (lambda x: x % 0.1, torch.arange(-COUNT, COUNT) / 10),
        "floor_divide": (lambda x: x // 0.1, torch.arange(-COUNT, COUNT) / 10),
        "log2_of_powers": (torch.log2, 2.0 ** torch.arange(-30, 31)),
        "bitwise": (lambda a, b: (a & b, a | b, a ^ b, ~a, a & 255, a & -8), integers(), integers()),
        "bitwise_int32": (lambda a, b: (a & b, a | b, a ^ b, a >> 5), integers(torch.int32), integers(torch.int32)),
        "shifts": (lambda a, b: (a << b, a >> b), integers(), shifts),
        "powers": (lambda a, b, c: (a**7, b**c), integers(), small, shifts.int()),
        "sort": (lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)), tied(9, 70)),
        "topk": (lambda x: (x.topk(68)[0], x.topk(68, largest=False)[0]), tied(9, 70)),
        "long_topk": (lambda x: (*x.topk(300), x.argmax(1), x.long().cumsum(1)), distinct),
        "infinite_rows": (lambda x: (*x.max(1), *(-x).min(1), x.amax(0)), tied(9, 1).expand(9, 70).contiguous()),
        "running": (lambda x: (*x.cummax(1), *x.cummin(0)), tied(9, 70)),
        "search": (lambda a, b: (torch.searchsorted(a, b), torch.bucketize(b, a, right=True)), edges, tied(99)),
    }  # fmt: skip


def close_cases():
    """Relative errors alone, but for the functions that have zeros away from the origin."""
    special, wide = torch.special, magnitudes(-30, 1.9)
    return {
        "log1p": (torch.log1p, torch.cat([magnitudes(-30, 0), magnitudes(0, 30, signed=False)])),
        "expm1": (torch.expm1, wide),
        "log10": (torch.log10, magnitudes(-37, 38, signed=False)),
        "atan2": (torch.atan2, magnitudes(-9, 9), magnitudes(-9, 9)),
        "hypot": (torch.hypot, magnitudes(-30, 30), magnitudes(-30, 30)),
        "erfc": (torch.erfc, between(-4, 9)),
        "erfcx": (special.erfcx, torch.cat([between(-5, 9), magnitudes(0, 30, signed=False)])),
        "erfinv": (torch.erfinv, torch.cat([magnitudes(-30, 0), 1 - magnitudes(-7, 0, signed=False)])),
        "ndtri": (special.ndtri, torch.cat([between(0, 1), magnitudes(-37, -1, signed=False)])),
        "log_ndtr": (special.log_ndtr, between(-40, 9)),
        "bessel": (lambda x: (special.i0e(x), special.i1e(x)), magnitudes(-9, 9)),
        "gamma": (lambda x: (x.lgamma(), x.digamma()), torch.cat([between(-20, 20), magnitudes(-9, 30, signed=False)])),
    }


def decomposed(device, cases):
    """All cases as one model, in the form that TensorRT gets: as an engine on a GPU, and else run by PyTorch."""
    model = Function(lambda *given: [leaves(function(*own)) for (function, *_), own in zip(cases, given, strict=True)])
    inputs, options = [own for _, *own in cases], Options(require_full_compilation=True)
    graph = prepare(model, inputs, None, "cpu", options, Events()).graph
    parts, flat = split(graph, "tensorrt", options), [x.to(device) for own in inputs for x in own]
    parts.require_full()
    if device == "cpu":
        weights = {str(n.target): graph.weights.host(n.target) for n in parts.graph.fx.find_nodes(op="get_attr")}
        results = iter(to_module(parts.graph.fx, weights)(*flat))
    else:
        results = iter(build_plan(parts, Target(kilnrt.Device(device), options, Events())).executor.run(flat, ()))
    return [[next(results).cpu() for _ in own] for own in model(*inputs)]


def leaves(results):
    return [results] if torch.is_tensor(results) else list(results)


def differences(name, found, wanted, rtol, atol):
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        wrong = ~ours.isclose(theirs, rtol, atol, equal_nan=True) if ours.is_floating_point() else ours != theirs
        if wrong.any():
            first = [x[wrong][:4].tolist() for x in (ours, theirs)]
            yield f"{name}[{position}]: {wrong.sum()} wrong, such as {first[0]} for {first[1]}"


def test_exact_decompositions_give_the_same_bits(device):
    cases = exact_cases()
    # torch's vectorised FP32 fmod overflows for a quotient beyond FP32, where C's is exact.
    wanted = {name: leaves(f(*(x.double() if name == "fmod" else x for x in own))) for name, (f, *own) in cases.items()}
    wanted["fmod"] = [wanted["fmod"][0].float()]
    found = dict(zip(cases, decomposed(device, list(cases.values())), strict=True))
    assert [text for name in cases for text in differences(name, found[name], wanted[name], 0, 0)] == []


def test_approximations_keep_five_digits(device):
    cases, problems = close_cases(), []
    for (name, (function, *own)), found in zip(cases.items(), decomposed(device, list(cases.values())), strict=True):
        wanted = [result.float() for result in leaves(function(*(x.double() for x in own)))]
        problems += differences(name, found, wanted, 1e-5, 1e-5 if name == "gamma" else 0)
    assert problems == []


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (torch.sort, Input((2, 50000)), "compare over 67108864 pairs"),
        (torch.sort, Input((Dim("rows", opt=2, max=100), 1000)), "compare over 67108864 pairs"),
        (torch.linalg.inv, Input((9, 9)), "fixed order up to 8"),
        (torch.linalg.svdvals, Input((3, 3)), "its decomposition needs aten._linalg_svd"),
        (torch.erfc, Input((3,), torch.float64), "float64"),
    ],
)
def test_a_refusal_says_why_no_decomposition_served(function, x, reason):
    (refusal,) = kilnrt.explain(Function(function), [x]).refusals
    assert reason in refusal.reason


def test_a_decomposition_that_would_fix_a_dim_is_refused(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, torch.ops.aten.trace.default, lambda x: sum(x[n, n] for n in range(len(x))))
    size = Dim("size", min=2, opt=4, max=9)
    graph = prepare(Function(torch.trace), [Input((size, size))], None, "cpu", Options(), Events()).graph
    assert "would fix size at 4" in split(graph, "tensorrt", Options()).refusals[0].reason
    assert graph.shape(graph.inputs[0]) == ("size", "size")


def test_writes_inside_a_decomposition_are_kept():
    a, b = torch.randn(2, 3), torch.randn(4, 1)
    assert decomposed("cpu", [(torch.block_diag, a, b)])[0][0].equal(torch.block_diag(a, b))
