"""Ranges that are collected from `data=`."""

import itertools

import numpy as np
import pytest
import torch
from support import Function, assert_close, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kilnrt
from kilnrt import Dim, Input, KilnError


def ranges(fast):
    return [(dim.min, dim.opt, dim.max) for dim in fast.signature.dims]


def test_a_loader_with_labels_and_a_short_last_batch():
    loader = DataLoader(TensorDataset(torch.randn(19, 16), torch.zeros(19)), batch_size=8)
    fast = kilnrt.compile(model := mlp(), (torch.ones(8, 16),), data=loader, device="cpu")
    assert ranges(fast) == [(3, 8, 8)]
    assert_close(fast(x := torch.randn(5, 16)), model(x))


def test_sizes_that_move_together_share_a_dim_and_integers_keep_their_range():
    def function(table, ids, mask, scale):
        return table[ids - 100] * mask[..., None] * scale

    def batch(count, length):
        ids = 100 + np.arange(count * length).reshape(count, length) % 7
        return {"ids": ids, "mask": np.ones((count, length), np.int64), "scale": 0.5}

    model = Function(function, table=torch.randn(7, 4))
    fast = kilnrt.compile(model, data=(batch(*sizes) for sizes in [(1, 9), (4, 5), (2, 30)]), device="cpu")
    assert ranges(fast) == [(1, 2, 4), (5, 30, 30)]
    given = {name: torch.as_tensor(item) if name != "scale" else item for name, item in batch(3, 11).items()}
    assert_close(fast(**given), model(**given))


def test_an_input_given_as_a_range_is_kept_and_an_endless_loader_ends(monkeypatch):
    monkeypatch.setattr("kilnrt.frontends.batches.MAX_BATCHES", 20)
    data = ((torch.ones(2, 3), torch.ones(1 + count % 5)) for count in itertools.count())
    inputs = Input((Dim("rows", opt=2, max=64), 3)), torch.ones(9)
    fast = kilnrt.compile(Function(lambda x, y: x * y.sum()), inputs, data=data, device="cpu")
    assert [(low, high) for low, _, high in ranges(fast)] == [(1, 64), (1, 9)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no batches"), (torch.ones(2, 16), "takes batches"), ({"input": torch.ones(2, 16)}, "takes batches"),
        ([torch.ones(2, 16), torch.ones(16)], "Only its sizes may vary"),
        ([torch.ones(2, 16), (torch.ones(2, 16), 1)], "must be a tuple with the items"),
        ([(torch.ones(2, 16), torch.ones(2))], "such as its labels"),
    ],
)  # fmt: skip
def test_data_that_cannot_be_used(data, message):
    with pytest.raises(KilnError, match=message):
        kilnrt.explain(nn.ReLU(), data=data)
