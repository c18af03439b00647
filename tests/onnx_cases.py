"""ONNX's own node cases: which of them count, and how one is run and judged."""

import dataclasses
import functools
import warnings

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

import kilnrt
from kilnrt.frontends import source
from kilnrt.frontends.onnx import from_proto
from kilnrt.frontends.onnx.types import DTYPES, to_tensor

RANDOM = {"Bernoulli", "RandomUniformLike"}


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name.removeprefix("test_"): case for case in collect_testcases(None)}


def left_out(case):
    """What a case needs that is out of scope, if anything."""
    graph = case.model.graph
    for info in (*graph.input, *graph.output):
        if not info.type.HasField("tensor_type"):
            return "sequences or optionals"
        if info.type.tensor_type.elem_type not in DTYPES:
            return "strings" if info.type.tensor_type.elem_type == onnx.TensorProto.STRING else "a type PyTorch lacks"
    if any("training" in node.domain for node in graph.node) or "training" in case.name:
        return "training"
    return "randomness" if any(node.op_type in RANDOM for node in graph.node) else None


def tensor(data):
    return to_tensor(data if isinstance(data, onnx.TensorProto) else onnx.numpy_helper.from_array(np.array(data)), None)


def without_runtime(proto):
    """With no ONNX Runtime to fall back on, a case passes only by kilnrt's own ops."""
    return dataclasses.replace(from_proto(proto), runtime=None)


def evaluated(model, inputs):
    return source.read(model, inputs, None).module


def compiled(model, inputs, **options):
    return kilnrt.compile(model, inputs, **({"device": "cpu", "cache": False} | options))


def check(case, prepare):
    """A wrong answer raises `AssertionError`, and a refusal `KilnError`."""
    for inputs, expected in case.data_sets:
        inputs = list(map(tensor, inputs))
        results = prepare(without_runtime(case.model), inputs)(*inputs)
        for found, wanted in zip(results if len(expected) > 1 else [results], map(tensor, expected), strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            if not wanted.is_floating_point():
                assert found.tolist() == wanted.tolist()
                continue
            # The cases allow 0.1% whatever the type, and NumPy rounds their 16-bit answers at every step.
            step = torch.finfo(wanted.dtype).eps if wanted.itemsize in (2, 4) else 0
            largest = float(wanted.double().nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
            limits = {"rtol": case.rtol, "atol": max(case.atol, 2 * step * largest)}
            torch.testing.assert_close(found.double(), wanted.double(), equal_nan=True, **limits)
