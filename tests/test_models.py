"""Real architectures at their published sizes."""

import pytest
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from models import create
from support import backends_of, compile_on, relative_error

import kilnrt
from kilnrt import Dim, Input
from kilnrt.backends.fused.tile_cache import TileCache

BATCH, LENGTH = Dim("batch", min=1, opt=4, max=16), Dim("length", min=1, opt=128, max=384)
PRETRAINED = {
    "resnet50": "microsoft/resnet-50",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "vit": "google/vit-base-patch16-224",
}
each_model = pytest.mark.parametrize("name", PRETRAINED)
each_backend = pytest.mark.parametrize("backend", ["tensorrt", "fused"])
each_kind_of_shape = pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])


def inputs_of(name, batch, length):
    if name in ("resnet50", "vit"):
        return {"pixel_values": Input((batch, 3, 224, 224))}
    return {key: Input((batch, length), torch.int64) for key in ("input_ids", "attention_mask")}


@pytest.mark.pretrained
@each_model
@each_kind_of_shape
def test_pretrained_weights_become_one_engine(name, dynamic):
    small = Dim("batch", max=2), Dim("length", max=16)
    inputs = inputs_of(name, *(small if dynamic else (1, 16)))
    precision = "fp16" if name in ("bert", "gpt2") else None  # Half-precision convolutions are slow to check on a CPU.
    engine = kilnrt.build_engine(f"hf:{PRETRAINED[name]}", inputs, precision=precision, device="cpu")
    assert engine[1:4] == b"trt" and len(engine) > 90e6  # The header, and at least the weights.


@pytest.mark.gpu
@each_model
@each_kind_of_shape
@each_backend
def test_one_region_matches_the_source(name, dynamic, backend, monkeypatch):
    monkeypatch.setattr(TileCache, "recall", lambda _, family: family.tiles[0])  # Tuning changes no answers.
    model = create(name, "cuda")[0].model
    fast = compile_on(
        "cuda", model, inputs_of(name, *((BATCH, LENGTH) if dynamic else (4, 128))), precision="fp16", backends=backend
    )
    assert backends_of(fast.report) == [backend]
    for corner in ("min", "opt", "max"):
        given = dict(zip(fast.signature.arguments, fast.synthetic_inputs(fast.signature.corner(corner)), strict=True))
        wanted = model(**given)
        with torch.autocast("cuda"):
            own_loss = relative_error(model(**given)[0], wanted[0])
        for _ in range(3):  # Launched directly, captured, replayed.
            found = fast(**given)
            assert type(found) is type(wanted) and found.keys() == wanted.keys()
            assert relative_error(found[0], wanted[0]) < max(5e-3, 3 * own_loss)


@pytest.mark.gpu
@pytest.mark.pretrained
@each_backend
def test_pretrained_resnet_sees_a_cat_and_an_espresso(backend):
    model = transformers.ResNetForImageClassification.from_pretrained(
        PRETRAINED["resnet50"], dtype=torch.float32
    ).cuda()
    photos = [
        torch.tensor(photo).permute(2, 0, 1)[None] / 255 for photo in (skimage.data.chelsea(), skimage.data.coffee())
    ]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    images = (
        (torch.cat([F.interpolate(p, (224, 224), mode="bilinear", antialias=True) for p in photos]) - mean) / deviation
    ).cuda()
    fast = compile_on("cuda", model, [Input((BATCH, 3, 224, 224), example=images)], precision="fp16", backends=backend)
    assert backends_of(fast.report) == [backend]
    for batch in (images[:1], images.repeat(2, 1, 1, 1), images.repeat(8, 1, 1, 1)):
        assert relative_error(fast(batch).logits, model(batch).logits) < 5e-3
    cat, coffee = (model.config.id2label[index] for index in fast(images).logits.argmax(1).tolist())
    assert "cat" in cat and "espresso" in coffee
    if backend == "fused":
        assert_no_worse_than_half(fast, model, {"pixel_values": images})


@pytest.mark.gpu
@pytest.mark.pretrained
def test_folded_norms_hold_on_a_trained_text_model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).cuda()
    texts = ["A kiln fires clay until it is hard.", "Short one.", "The GPU waits for nobody, least of all for Python."]
    given = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to("cuda"))
    inputs = {key: Input((BATCH, LENGTH), example=tensor) for key, tensor in given.items()}
    assert_no_worse_than_half(compile_on("cuda", model, inputs, precision="fp16", backends="fused"), model, given)


def assert_no_worse_than_half(fast, model, given):
    truth = model(**given)[0]
    halved = model.half()(**{key: x.half() if x.is_floating_point() else x for key, x in given.items()})[0]
    errors = relative_error(fast(**given)[0], truth), relative_error(halved, truth)
    print("kilnrt's error, and PyTorch's:", errors)
    assert errors[0] <= 1.5 * errors[1]
