"""Sizes that torch computes in floating point become expressions in whole numbers."""

import math
import operator
import random

import torch

from kilnrt import torch_private
from kilnrt.core import sizes
from kilnrt.ir.symbolic import from_sympy


def test_a_rounded_fraction_keeps_its_value():
    size = torch_private.new_size(torch_private.new_fake_mode(), "n", 12, 200)
    symbols, generator, whole = {torch_private.sympy_expr(size): "n"}, random.Random(0), 0
    for _ in range(150):
        operations = generator.choices([operator.add, operator.sub, operator.mul, operator.truediv], k=2)
        numbers = generator.choices([0.5, 1.5, 2.0, 3.0, 0.7, 32, 20.25], k=2)
        rounding = generator.choice([math.floor, math.ceil, math.trunc])
        steps = operations[0], numbers[0], operations[1], numbers[1]

        def computed(n, first=steps[0], a=steps[1], second=steps[2], b=steps[3], rounding=rounding):
            return rounding(second(first(torch.sym_float(n), a), b))

        expr = from_sympy(torch_private.sympy_expr(computed(size)), symbols)
        if sizes.operations_in(expr) <= {"+", "*", "//", "max", "min"}:
            whole += 1
            assert [sizes.evaluate(expr, {"n": n}) for n in range(1, 200)] == list(map(computed, range(1, 200))), steps
    assert whole > 60
