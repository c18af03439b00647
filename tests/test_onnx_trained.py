"""Trained ONNX models, against ONNX Runtime."""

from collections import Counter

import downloads
import onnx_models
import pytest
import torch
import transformers
from faulty import BuiltByTensorRT, install
from onnx_models import in_onnxruntime, ops_of
from support import assert_close, backends_of, compile_on, relative_error

import kilnrt
from kilnrt import Dim, Input
from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.planner.plan import split

pytestmark = pytest.mark.pretrained

BATCH = Dim("batch", min=1, opt=1, max=2)
OCR_SHAPES = {
    "det": (BATCH, 3, Dim("height", min=32, opt=64, max=128), Dim("width", min=32, opt=96, max=128)),
    "rec": (BATCH, 3, 48, Dim("width", min=16, opt=96, max=160)),
}
OCR_CALLS = {"det": [(1, 3, 64, 96), (2, 3, 96, 128)], "rec": [(1, 3, 48, 16), (2, 3, 48, 123)]}


@pytest.mark.parametrize("part", OCR_SHAPES)
def test_pp_ocr_becomes_one_engine_with_dynamic_shapes(part):
    engine = kilnrt.build_engine(downloads.pp_ocr(part, "onnx"), [Input(OCR_SHAPES[part])], precision="fp16")
    assert len(engine) > 2e6


@pytest.mark.parametrize("part", OCR_SHAPES)
def test_pp_ocr_matches(part, device):
    """On noise the detector's sigmoid is far out in its tail, where TF32 costs 3% and the planner may repair."""
    path = downloads.pp_ocr(part, "onnx")
    fast = compile_on(device, path, [Input(OCR_SHAPES[part])], require_full_compilation=True, repair=part == "det")
    print(fast.report)
    for shape in OCR_CALLS[part]:
        x = onnx_models.text_image(*shape) + torch.randn(shape) / 32
        wanted = in_onnxruntime(path, x)
        assert wanted.max() > 0.1 and relative_error(fast(x), wanted) < (1e-4 if device == "cpu" else 2e-2)


def test_minilm_gets_whole_ops_and_matches(device):
    path, shape = onnx_models.minilm(), (BATCH, Dim("length", min=2, opt=16, max=32))
    fast = compile_on(device, path, [Input(shape)] * 3, require_full_compilation=True)
    assert {"scaled_dot_product_attention", "layer_norm", "gelu", "linear"} <= ops_of(fast.report)
    assert not {"softmax.int", "erf", "matmul", "sqrt"} & ops_of(fast.report)
    ids, mask = torch.randint(30000, (2, 11)), (torch.arange(11) < torch.tensor([[11], [6]])).long()
    assert_close(fast(ids, mask, ids * 0), in_onnxruntime(path, ids, mask, ids * 0), 1e-3)


def test_minilm_gets_the_fused_kernels_that_it_gets_from_pytorch():
    def kinds(model):
        options, ids = Options(precision="fp16"), torch.ones(1, 128, dtype=torch.int64)
        graph = prepare(model, [ids] * 3, None, "cpu", options, Events()).graph
        (region,) = split(graph, "fused", options).regions
        return Counter(task.kind for task in Lowering(region, Gpu(90, 132, 232448)).schedule.tasks)

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    assert kinds(onnx_models.minilm()) == kinds(transformers.BertModel(config, add_pooling_layer=False).eval())


def test_piper_matches_without_noise_and_has_its_decoder_compiled(device, monkeypatch):
    path, quiet = onnx_models.piper(), torch.tensor([0.0, 1.0, 0.0])
    inputs = [Input((1, Dim("phonemes", min=8, opt=12, max=24))), Input((1,)), quiet]
    if device == "cpu":  # The engines are built all the same, though PyTorch runs in their place.
        install(monkeypatch, inductor=BuiltByTensorRT())
    backend = "inductor" if device == "cpu" else "tensorrt"
    fast = compile_on(device, path, inputs, backends=[backend])
    print(fast.report)
    assert "nonzero" not in ops_of(fast.report)
    assert backends_of(fast.report).count(backend) == 2 and fast.report.regions[-1].backend == backend, fast.report
    for count in (9, 24):
        call = torch.randint(1, 130, (1, count)), torch.tensor([count]), quiet
        found, wanted = fast(*call), in_onnxruntime(path, *call)
        assert found.shape == wanted.shape and relative_error(found, wanted) < (1e-3 if device == "cpu" else 3e-2)
    noisy = [fast(*call[:2], torch.tensor([0.667, 1.0, 0.0])) for _ in range(2)]
    assert not torch.equal(*noisy)
