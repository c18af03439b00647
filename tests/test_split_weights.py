"""FP32 products on TensorRT for RTX split each weight in two, and keep the halves out of the engine."""

import pytest
import torch
from support import compile_on, relative_error

import kilnrt
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.planner.plan import split
from kilnrt.runtime.tensorrt_library import find_library


def wide():
    return torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8)).eval()


def test_a_large_weight_stays_out_of_the_engine():
    model, options, outside = wide(), Options(), {}
    prepared = prepare(model, (torch.randn(4, 512),), None, "cpu", options, Events())
    (region,) = split(prepared.graph, "tensorrt", options).regions
    plan, _ = build_plan(region, find_library(None), options.tensorrt, prepared.device, Events(), outside=outside)
    assert sum(outside.values()).equal(model[0].weight)
    assert len(plan) < model[0].weight.nbytes


@pytest.mark.gpu
def test_it_is_exact_before_and_after_saving(tmp_path):
    model = wide().cuda()
    fast = compile_on("cuda", model, [kilnrt.Input((kilnrt.Dim("batch", max=8), 5, 512))])
    fast.save(tmp_path / "wide.kiln")
    for program in (fast, kilnrt.load(tmp_path / "wide.kiln")):
        for batch in (1, 8, 8):
            x = torch.randn(batch, 5, 512).cuda()
            assert relative_error(program(x), model(x)) < 1e-5
