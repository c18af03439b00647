"""Every private or experimental torch name that kilnrt uses. Check these first when torch changes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves

DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
"""What a trace raises where the code needs to know more about the data than it can."""


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def has_kernel(op: OpOverload) -> bool:
    """False for TorchScript's built-ins, which share the `aten` namespace."""
    return torch._C._dispatch_has_kernel(op.name())


def assume(condition: Any) -> None:
    torch._check(condition)


def assume_at_most(size: Any, maximum: int) -> None:
    """torch takes every size to be at least 2, so a maximum of 2 would fix it there."""
    assume(size <= max(maximum, 3))


def is_certain(condition: Any) -> bool:
    """Whether a condition on symbolic sizes always holds. Unlike `bool`, this assumes nothing new."""
    return statically_known_true(condition)


@contextmanager
def untraced() -> Iterator[None]:
    """Inside this block, ops run on real tensors even while a trace is under way."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    with _disable_current_modes() if has_modes else nullcontext(), torch._C.DisableTorchFunction():
        yield


def fake_mode_of(values: Sequence[Any]) -> FakeTensorMode | None:
    return torch._guards.detect_fake_mode(values)


def new_fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher(), torch.no_grad(), tracing_any_convolution():
        yield


def new_size(mode: Any, name: str, hint: int, maximum: int) -> torch.SymInt:
    """A symbolic size, which like all of torch's is taken to be at least 2."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(hint, source, dynamic_dim=DimDynamic.DYNAMIC)
    size = mode.shape_env.create_symintnode(symbol, hint=hint, source=source)
    assume_at_most(size, maximum)
    return size


def sympy_expr(size: Any) -> Any:
    return size.node.expr


def is_contiguous(fake: torch.Tensor) -> bool:
    """Unlike the method of that name, this assumes nothing new about symbolic sizes."""
    from torch._prims_common import is_contiguous_or_false

    return is_contiguous_or_false(fake)


def size_hint(size: Any) -> int:
    """The value that a symbolic size had in the example."""
    return size.node.hint


def assumptions(mode: Any) -> list[Any]:
    """What a trace took for granted about sizes, as sympy expressions in today's symbols."""
    env = mode.shape_env
    deferred = [item for items in env.deferred_runtime_asserts.values() for item in items]
    return [env.replace(item.expr) for item in (*env.guards, *deferred)]


def guards_of(program: Any) -> list[str]:
    """What an exported program assumes of its inputs' sizes beyond their ranges, as Python."""
    return program._guards_code


def size_bounds(size: torch.SymInt) -> tuple[Any, Any]:
    """The upper one may be infinite."""
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return bounds.lower, bounds.upper


def marked_ranges(tensor: Any) -> dict[int, tuple[int | None, int | None]]:
    """The `min` and `max` that `mark_dynamic` was given, by axis."""
    return {marked.dim: (marked.min, marked.max) for marked in getattr(tensor, "_dynamo_dynamic_range", ())}


def is_module_tensor(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo took an input of its graph from a module, as opposed to the call's arguments."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})


def member_count(module: torch.nn.Module) -> int:
    """Its own submodules, parameters and buffers. The public iterators take a second for 200,000 modules."""
    return len(module._modules) + len(module._parameters) + len(module._buffers)


def was_written(fake: torch.Tensor) -> bool:
    return fake._version > 0


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Tensors of one type and device end to end, with no Python call for each."""
    return torch._utils._flatten_dense_tensors(tensors)


SET_GRAD_ENABLED = torch._C._set_grad_enabled


def decompositions() -> dict[Any, Callable[..., Any]]:
    """All of torch's, with the reference implementations."""
    from torch._decomp import decomposition_table

    return dict(decomposition_table)


_LOG_FAILED_TRACES = ("fx.experimental.symbolic_shapes", "fx.experimental.recording", "_subclasses.fake_tensor")


@contextmanager
def vetting_assumptions(mode: Any, vet: Callable[[Any, Any], None]) -> Iterator[None]:
    """`vet` sees each sympy expression about sizes with the value about to be assumed for it, and may raise."""
    loggers = [logging.getLogger(f"torch.{name}") for name in _LOG_FAILED_TRACES]
    mode.shape_env._check_frozen = vet
    for logger in loggers:
        logger.addFilter(_never)
    try:
        yield
    finally:
        del mode.shape_env._check_frozen
        for logger in loggers:
            logger.removeFilter(_never)


def _never(_: logging.LogRecord) -> bool:
    return False


def trace(function: Callable[..., Any], values: Sequence[Any], mode: Any, table: Any) -> torch.fx.Graph:
    """The ATen graph of `function`, called on fake `values`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with faking(mode):
        return make_fx(function, table)(*values).graph


# Each is asked on every call, and costs a fraction of its public wrapper. CPU builds of torch lack them.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)


def spin(cycles: int) -> None:
    """Keep the current stream busy for that many of the GPU's clock cycles."""
    torch.cuda._sleep(cycles)


def current_annotations() -> dict[str, Any]:
    """Those of the `annotated` block that is open."""
    return torch.fx.traceback.get_current_meta().get("custom", {})


@contextmanager
def allocating_from(pool: Any, gpu_id: int) -> Iterator[None]:
    """Send the current stream's allocations to a private pool. Each use needs one `release_pool`."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(gpu_id, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(gpu_id, pool)


def release_pool(pool: Any, gpu_id: int) -> None:
    torch._C._cuda_releasePool(gpu_id, pool)


@contextmanager
def annotated(**annotations: Any) -> Iterator[None]:
    """Ops that an export traces inside this block get the annotations in `meta["custom"]`."""
    with torch.fx.traceback.preserve_node_meta(), torch.fx.traceback.annotate(annotations):
        torch.fx.traceback.set_stack_trace(["annotated"])  # Walking the real stack for each op takes long.
        yield


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@contextmanager
def whole_rnns() -> Iterator[None]:
    """torch finds an RNN's shapes by unrolling it, which is slow and fixes its length. Here they are computed."""
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    def shapes(unroll: Any, x: Any, first: Any, *rest: Any) -> Any:
        if not isinstance(x, torch._subclasses.FakeTensor) or get_proxy_mode() is not None:
            return unroll(x, first, *rest)
        states, (both_ways, batch_first) = first if isinstance(first, list | tuple) else [first], rest[-2:]
        in_time = x.transpose(0, 1) if batch_first else x  # The kernels keep time outermost.
        result = x.new_empty(*in_time.shape[:2], states[0].shape[2] * (1 + both_ways))
        return result.transpose(0, 1) if batch_first else result, *(state.new_empty(state.shape) for state in states)

    key, aten = torch._C.DispatchKey.CompositeImplicitAutograd, torch.ops.aten
    kernels = {
        op: op.py_kernels[key] for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    }

    def install(chosen: dict[OpOverload, Any]) -> None:
        for op, kernel in chosen.items():
            op.py_kernels[key] = decomposition_table[op] = kernel
            op._dispatch_cache.clear()

    install({op: partial(shapes, kernel) for op, kernel in kernels.items()})
    try:
        yield
    finally:
        install(kernels)


def profiler_range(name: str) -> Any:
    """Like `torch.profiler.record_function`, at a fraction of its cost. The trace lists it among the ops."""
    return torch._C._profiler._RecordFunctionFast(name)


# After the arguments of `convolution` it takes cuDNN's flags: benchmark, deterministic, enabled and allow_tf32.
CONVOLUTION_WITH_FLAGS = torch.ops.aten._convolution.default


def has_quotient(number: torch.SymFloat) -> bool:
    from torch.utils._sympy.functions import FloatTrueDiv, IntTrueDiv

    return sympy_expr(number).has(FloatTrueDiv, IntTrueDiv)


@contextmanager
def tracing_any_convolution() -> Iterator[None]:
    """A fake convolution chooses a library by its size, which torch 2.11 cannot do for one that the data decides."""
    from torch._meta_registrations import meta_conv
    from torch._subclasses.fake_impls import op_implementations_dict as fakes
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    op = torch.ops.aten.convolution.default
    own = fakes[op]

    def fake(mode: Any, called: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_free_unbacked_symbols(x):
            return own(mode, called, x, *args, **kwargs)
        with mode:
            return meta_conv(x, *args, **kwargs)

    fakes[op] = fake
    try:
        yield
    finally:
        fakes[op] = own


@contextmanager
def exporting() -> Iterator[None]:
    """Export reads cuDNN's old TF32 flag, which raises once a user has set the new ones, as torch advises."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restoring, whole_rnns(), tracing_any_convolution():
        try:
            cudnn.allow_tf32  # noqa: B018
        except RuntimeError:
            for kind in (cudnn.conv, cudnn.rnn):
                restoring.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
            cudnn.allow_tf32 = True
        yield


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_only_a_type(tensor: Any) -> bool:
    """Whether a tensor is fake and dense, with no value that torch keeps and no size that the data decides."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    if not is_fake(tensor) or tensor.constant is not None or tensor.layout != torch.strided:
        return False
    return not (tensor._has_symbolic_sizes_strides and has_free_unbacked_symbols(tensor))


def fake_like(fake: Any) -> torch.Tensor:
    """What `detach` gives, in a tenth of its time."""
    from torch._subclasses.fake_impls import fast_detach

    return fast_detach(fake.fake_mode, fake)


def is_certain_from_one(condition: Any, sizes: Sequence[Any] | None = None) -> bool:
    """Like `is_certain`, but also where any of `sizes` is 1, which torch rules out. By default, any size may be."""
    if not isinstance(condition, torch.SymBool) or not is_certain(condition):
        return condition is True
    expr = sympy_expr(condition)
    given = expr.free_symbols if sizes is None else {sympy_expr(s) for s in sizes if isinstance(s, torch.SymInt)}
    ones = dict.fromkeys(given & expr.free_symbols, 1)
    cases = [expr.subs(ones), *(expr.subs(symbol, 1) for symbol in ones)]
    return all(condition.node.shape_env._maybe_evaluate_static(case) if case.free_symbols else case for case in cases)
