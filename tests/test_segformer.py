"""TensorRT for RTX 1.6 gets SegFormer wrong. These narrow down where."""

import pytest
import torch
from architectures import ARCHITECTURES, create
from support import compile_on, relative_error

from kilnrt.backends.tensorrt.converters import resizing


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["gathered", "encoder"])
def test_segformer(way, monkeypatch):
    model = create("segformer-b0", "cuda")
    x = torch.randn(ARCHITECTURES["segformer-b0"].inputs["pixel_values"].shape, device="cuda")
    monkeypatch.setattr(resizing, "is_certain", lambda _: False)
    model = model.segformer if way == "encoder" else model
    fast = compile_on("cuda", model, (x,), precision="fp16", cuda_graphs=0)
    assert relative_error(fast(x)[0], model(x)[0]) < 5e-3
