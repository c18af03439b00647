"""Saves functions as Paddle models, and gets Paddle's own answers for them."""

import contextlib

import numpy as np
import pytest
import torch

from kilnrt.frontends import paddle as front_end
from kilnrt.frontends import source as sources

paddle = pytest.importorskip("paddle")


@contextlib.contextmanager
def static(legacy=False):
    """Gives an empty program to add ops to, and one that fills its parameters."""
    with paddle.pir_utils.OldIrGuard() if legacy else contextlib.nullcontext():
        paddle.enable_static()
        try:
            main, startup = paddle.static.Program(), paddle.static.Program()
            with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
                yield main, startup
        finally:
            paddle.disable_static()


def save(prefix, function, inputs, legacy=False, batched=False, run=True):
    """Returns what Paddle's executor answers. With `batched`, the first input's first size is left open."""
    with static(legacy) as (main, startup):
        shapes = [[-1, *x.shape[1:]] if batched and not index else x.shape for index, x in enumerate(inputs)]
        fed = [paddle.static.data(f"x{index}", shapes[index], x.dtype) for index, x in enumerate(inputs)]
        results = function(*fed)
        results = list(results) if isinstance(results, list | tuple) else [results]
        executor = paddle.static.Executor("cpu")
        executor.run(startup)
        paddle.static.save_inference_model(str(prefix), fed, results, executor, program=main)
    return answers(prefix, inputs, legacy) if run else None


def answers(prefix, inputs, legacy=False):
    """Runs the saved files, since saving prunes and rewrites a program."""
    with static(legacy):
        executor = paddle.static.Executor("cpu")
        program, names, results = paddle.static.load_inference_model(str(prefix), executor)
        feed = {name: inputs[int(name[1:])].copy() for name in names}
        return list(map(np.array, executor.run(program, feed, results, return_numpy=False)))


def raw(op, inputs, outputs="Out", **attributes):
    """Adds a legacy op that no function writes any more. `outputs` has a slot's type after a colon."""
    block = paddle.static.default_main_program().current_block()
    slots = [slot.partition(":") for slot in outputs.split()]
    made = {name: block.create_var(dtype=dtype or "float32") for name, _, dtype in slots}
    block.append_op(type=op, inputs=inputs, outputs=made, attrs=attributes)
    return list(made.values())


def unchecked(op, inputs, output, **attributes):
    """Adds a legacy op that has no kernel in this build of Paddle, which `raw` would refuse."""
    block = paddle.static.default_main_program().current_block()
    like = next(iter(inputs.values()))
    result = block.create_var(dtype=like.dtype, shape=like.shape)
    described = block.desc.append_op()
    described.set_type(op)
    for slot, variable in inputs.items():
        described.set_input(slot, [variable.name])
    described.set_output(output, [result.name])
    for name, setting in attributes.items():
        described._set_attr(name, setting)
    described.check_attrs()
    block._sync_with_cpp()
    return result


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def evaluated(path, inputs):
    """What the op table answers, without a capture."""
    source = sources.read(path, inputs, None)
    return as_list(source.module(*map(torch.from_numpy, inputs)))


def without_paddle(path):
    """The model as it is read on a machine that has no Paddle, so that no op can fall back to it."""
    model = front_end.read(path)
    model.runtime = None
    return model


def assert_same(found, wanted, tolerance=2e-5):
    found, wanted = as_list(found), as_list(wanted)
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = (torch.as_tensor(np.array(item)) for item in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
