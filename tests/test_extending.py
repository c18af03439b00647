"""Users' converters and plugins, and the page that lists the ops."""

import ops_table
import pytest
import torch
from support import Function, assert_close, backends_of, compile_on, mlp

import kilnrt
from kilnrt.backends.tensorrt import registry


@torch.library.custom_op("kilnrt_tests::spread", mutates_args=())
def spread(x: torch.Tensor, gain: float = 2.0, *, axis: int = -1) -> tuple[torch.Tensor, torch.Tensor]:
    return x * gain, x.sum(axis) - 1


spread.register_fake(lambda x, gain=2.0, *, axis=-1: (x.clone(), x.sum(axis)))


def convert_spread(net, x, gain, axis=-1):
    return x * gain, net.reduce("SUM", x, [axis], False) - 1


@pytest.fixture(autouse=True)
def own_registry():
    before = {op: list(entries) for op, entries in registry.CONVERTERS.items()}
    yield
    registry.CONVERTERS.clear()
    registry.CONVERTERS.update(before)


def model():
    return Function(lambda layer, x: (*spread(layer(x)), *spread(x, 0.5, axis=0)), layer=mlp())


def reasons():
    return [refusal.reason for refusal in kilnrt.explain(model(), (torch.ones(4, 16),), min_block_size=0).refusals]


def test_a_users_op_joins_the_engine(device):
    source, inputs = model().to(device), [kilnrt.Input((kilnrt.Dim("batch", max=8), 16))]
    assert reasons() == ["it has no converter"] * 2
    kilnrt.converter(spread)(convert_spread)
    assert backends_of(kilnrt.explain(source, inputs)) == ["tensorrt"]
    assert kilnrt.build_engine(source, inputs, device="cpu" if device == "cpu" else None)
    assert_close(compile_on(device, source, inputs)(x := torch.randn(3, 16, device=device)), source(x))


@pytest.mark.parametrize(
    "op",
    [torch.ops.kilnrt_tests.spread, torch.ops.kilnrt_tests.spread.default, "kilnrt_tests::spread"],
    ids=["packet", "overload", "name"],
)
def test_each_way_to_name_an_op(op):
    kilnrt.converter(op)(convert_spread)
    assert reasons() == []


def test_a_check_refuses_single_nodes():
    kilnrt.converter(spread, check=lambda node: "its gain is small" if node.args[1] < 1 else None)(convert_spread)
    assert reasons() == ["its gain is small"]


@pytest.mark.parametrize("op", [torch.relu, convert_spread, "spread", None])
def test_what_is_no_op_is_an_error(op):
    with pytest.raises(kilnrt.KilnError, match=r"torch\.library\.custom_op"):
        kilnrt.converter(op)


def test_a_converter_that_gives_the_wrong_shape_is_named():
    kilnrt.converter(spread)(lambda net, x, gain, axis=-1: (x, x))
    with pytest.raises(kilnrt.KilnError, match=r"could not be converted: .*the shape \(4, 16\), not \(4,\)"):
        kilnrt.build_engine(model(), (torch.ones(4, 16),), device="cpu")


def test_a_plugin_that_tensorrt_lacks_is_refused():
    kilnrt.plugin(spread, "Spread")
    for reason in reasons():
        assert reason.endswith("has no plugins") or reason.startswith("no IPluginV3 Spread of version 1")
    assert len(reasons()) == 2


def test_the_page_of_ops_is_current():
    assert ops_table.PAGE.read_text() == ops_table.current_page(), "Run `python tests/ops_table.py`."
