"""Twenty-five varied architectures each become one TensorRT engine that gives the source's answers."""

import pytest
import torch
from architectures import ARCHITECTURES, create
from support import backends_of, compile_on, relative_error
from torch.utils._pytree import tree_leaves

import kilnrt

WRONG_IN_TENSORRT = {"segformer-b0"}  # In TensorRT for RTX 1.6, its first engine is off by a tenth.


def assert_one_engine(report):
    """Some releases of wav2vec 2.0 draw a number for each layer that they never read."""
    assert backends_of(report).count("tensorrt") == 1
    assert {refusal.op for refusal in report.refusals} <= {"aten.rand.default"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tensorrt_takes_all_of_it(name):
    assert_one_engine(kilnrt.explain(create(name, "cpu"), ARCHITECTURES[name].inputs, precision="fp16", device="cpu"))


@pytest.mark.parametrize("name", ["mobilenet-v2-0.35", "pythia-14m", "lstm-word-model"])
def test_the_engine_builds(name):
    model = create(name, "cpu")
    engine = kilnrt.build_engine(model, ARCHITECTURES[name].inputs, precision="fp16", device="cpu")
    assert len(engine) > 2 * sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_engine_matches_the_source(name):
    model, needs_repair = create(name, "cuda"), name in WRONG_IN_TENSORRT
    fast = compile_on("cuda", model, ARCHITECTURES[name].inputs, precision="fp16", cuda_graphs=0, repair=needs_repair)
    assert_one_engine(fast.report)
    for sizes in dict.fromkeys(map(fast.signature.corner, ("opt", "min", "max"))):
        given = dict(zip(fast.signature.arguments, fast.synthetic_inputs(sizes), strict=True))
        wanted = tree_leaves(model(**given))
        with torch.autocast("cuda"):
            own_losses = list(map(relative_error, tree_leaves(model(**given)), wanted))
        errors = list(map(relative_error, tree_leaves(fast(**given)), wanted))
        print(name, sizes, "errors", errors, "and under autocast", own_losses)
        assert all(error < max(5e-3, 3 * loss) for error, loss in zip(errors, own_losses, strict=True))

    # A match says little where the weights let nothing of the input through.
    reversed_inputs = {key: x if "mask" in key else x.flip(-1) for key, x in given.items()}
    assert max(map(relative_error, tree_leaves(model(**reversed_inputs)), wanted)) > 10 * max(errors)
