"""TensorRT for RTX 1.6 gets SegFormer wrong at a batch of 2. These narrow down where."""

import pytest
import torch
from architectures import ARCHITECTURES, create
from support import compile_on, relative_error

from kilnrt.backends.tensorrt import builder
from kilnrt.backends.tensorrt.converters import resizing


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["one_stream", "gathered", "repaired", "encoder", "single"])
def test_segformer(way, monkeypatch):
    model = create("segformer-b0", "cuda")
    x = torch.randn(ARCHITECTURES["segformer-b0"].inputs["pixel_values"].shape, device="cuda")
    if way == "one_stream":
        configure = builder.configure

        def on_one_stream(config, *rest):
            configure(config, *rest)
            config.max_aux_streams = 0

        monkeypatch.setattr(builder, "configure", on_one_stream)
    if way == "gathered":
        monkeypatch.setattr(resizing, "is_certain", lambda _: False)
    model, x = model.segformer if way == "encoder" else model, x[:1] if way == "single" else x
    fast = compile_on("cuda", model, (x,), precision="fp16", cuda_graphs=0, repair=way == "repaired")
    print(fast.report)
    assert relative_error(fast(x)[0], model(x)[0]) < 5e-3


@pytest.mark.gpu
def test_an_fp32_resnet_is_right_on_one_stream(monkeypatch):
    import models

    configure = builder.configure
    monkeypatch.setattr(builder, "configure", lambda c, *rest: (configure(c, *rest), setattr(c, "max_aux_streams", 0)))
    model, draw = models.create("resnet50", "cuda")
    fast = compile_on("cuda", model, (x := draw(1),))
    assert max(relative_error(fast(x), model(x)) for _ in range(50)) < 1e-2
