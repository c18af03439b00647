"""Published architectures, each in a small published configuration, with seeded random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn

from kilnrt import Dim, Input

BATCH, LENGTH = Dim("batch", min=1, opt=2, max=4), Dim("length", min=8, opt=32, max=64)


@dataclass
class Architecture:
    make: Callable[[], nn.Module]
    inputs: dict


class WordModel(nn.Module):
    """The small language model of Zaremba, Sutskever and Vinyals (2014)."""

    def __init__(self):
        super().__init__()
        self.embedding, self.decoder = nn.Embedding(10_000, 200), nn.Linear(200, 10_000)
        self.lstm = nn.LSTM(200, 200, num_layers=2, batch_first=True)

    def forward(self, input_ids):
        outputs, (hidden, memory) = self.lstm(self.embedding(input_ids))
        return self.decoder(outputs), hidden, memory


def _ddpm():
    import diffusers

    return diffusers.UNet2DModel(
        sample_size=32, block_out_channels=(128, 256, 256, 256), attention_head_dim=None, downsample_padding=0,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        flip_sin_to_cos=False, freq_shift=1, norm_eps=1e-6,
    )  # fmt: skip


def _model(name, **settings):
    kind = getattr(hf, name)
    return lambda: kind(kind.config_class(**settings))


def _layers(count, width, heads, inner=None):
    return {
        "num_hidden_layers": count, "hidden_size": width, "num_attention_heads": heads,
        "intermediate_size": inner or 4 * width,
    }  # fmt: skip


def _image(height, width=None):
    return {"pixel_values": Input((2, 3, height, width or height))}


def _ids(name="input_ids", shape=(BATCH, LENGTH)):
    return {name: Input(shape, torch.int64, values=(3, 10_000))}


def _text(shape=(BATCH, LENGTH)):
    return _ids(shape=shape) | {"attention_mask": Input(shape, torch.int64)}


_IMAGENET = {"num_labels": 1000}
_DINOV2_SMALL = {
    "model_type": "dinov2", "hidden_size": 384, "num_attention_heads": 6, "image_size": 518,
    "out_indices": [9, 10, 11, 12], "reshape_hidden_states": False,
}  # fmt: skip

ARCHITECTURES = {
    # Convolutional classifiers.
    "resnet-18": Architecture(_model(
        "ResNetForImageClassification", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512],
        **_IMAGENET), _image(224)),
    "mobilenet-v2-0.35": Architecture(_model(
        "MobileNetV2ForImageClassification", depth_multiplier=0.35, image_size=96, num_labels=1001), _image(96)),
    "efficientnet-b0": Architecture(_model(
        "EfficientNetForImageClassification", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280,
        image_size=224, **_IMAGENET), _image(224)),
    "regnet-y-200mf": Architecture(_model(
        "RegNetForImageClassification", depths=[1, 1, 4, 7], hidden_sizes=[24, 56, 152, 368], groups_width=8,
        **_IMAGENET), _image(224)),
    "convnext-v2-atto": Architecture(_model(
        "ConvNextV2ForImageClassification", depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320], **_IMAGENET),
        _image(224)),
    # Detectors.
    "detr-resnet-50": Architecture(_model(
        "DetrForObjectDetection", backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91),
        _image(256, 320)),
    "deformable-detr": Architecture(_model(
        "DeformableDetrForObjectDetection", backbone_config=hf.ResNetConfig(out_indices=[2, 3, 4]), num_labels=91),
        _image(256, 320)),
    "yolos-tiny": Architecture(_model(
        "YolosForObjectDetection", **_layers(12, 192, 3), image_size=[800, 1333], use_mid_position_embeddings=False,
        num_labels=91), _image(256, 320)),
    # A result for each pixel.
    "segformer-b0": Architecture(_model("SegformerForSemanticSegmentation", num_labels=150), _image(256)),
    "deeplab-v3-mobilevit-xxs": Architecture(_model(
        "MobileViTForSemanticSegmentation", hidden_sizes=[64, 80, 96], neck_hidden_sizes=[16, 16, 24, 48, 64, 80, 320],
        expand_ratio=2.0, output_stride=16, num_labels=21), _image(256)),
    "depth-anything-small": Architecture(_model(
        "DepthAnythingForDepthEstimation", backbone_config=_DINOV2_SMALL), _image(224, 280)),
    # Vision transformers.
    "deit-tiny": Architecture(_model(
        "DeiTForImageClassificationWithTeacher", **_layers(12, 192, 3), **_IMAGENET), _image(224)),
    "swin-tiny": Architecture(_model("SwinForImageClassification", **_IMAGENET), _image(224)),
    "tinyclip-8m": Architecture(_model(
        "CLIPModel", text_config=_layers(3, 256, 4), vision_config=_layers(10, 256, 4) | {"patch_size": 16}),
        _text((3, 16)) | _image(224)),
    # Text encoders.
    "bert-tiny": Architecture(_model("BertModel", **_layers(2, 128, 2)), _text()),
    "deberta-v3-xsmall": Architecture(_model(
        "DebertaV2Model", **_layers(12, 384, 6), relative_attention=True, position_buckets=256, share_att_key=True,
        norm_rel_ebd="layer_norm", pos_att_type=["p2c", "c2p"], position_biased_input=False), _text((2, 32))),
    "modernbert-ettin-17m": Architecture(_model("ModernBertModel", **_layers(7, 256, 4, 384)), _text((2, 160))),
    # Text decoders.
    "distilgpt2": Architecture(_model("GPT2LMHeadModel", n_layer=6, use_cache=False), _text((2, 32))),
    "pythia-14m": Architecture(_model(
        "GPTNeoXForCausalLM", **_layers(6, 128, 4), vocab_size=50304, use_cache=False), _text()),
    "llama-68m": Architecture(_model("LlamaForCausalLM", **_layers(2, 768, 12), use_cache=False), _text()),
    # Encoders with decoders, and speech.
    "t5-efficient-tiny": Architecture(_model(
        "T5ForConditionalGeneration", d_model=256, d_ff=1024, num_layers=4, num_heads=4, use_cache=False),
        _text((2, 32)) | _ids("decoder_input_ids", (2, 12))),
    "whisper-tiny": Architecture(_model("WhisperForConditionalGeneration", use_cache=False),
        {"input_features": Input((1, 80, 3000))} | _ids("decoder_input_ids", (1, 12))),
    "wav2vec2-base": Architecture(_model("Wav2Vec2ForCTC"), {"input_values": Input((1, 16_000))}),
    # Diffusion and recurrence.
    "ddpm-cifar10-unet": Architecture(
        _ddpm, {"sample": Input((2, 3, 32, 32)), "timestep": Input((2,), torch.int64, values=(0, 1000))}),
    "lstm-word-model": Architecture(WordModel, _ids()),
}  # fmt: skip


@torch.no_grad()
def create(name, device):
    """Biases and gains start as 0 and 1, which hides mistakes, and batch norms start without statistics."""
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    with torch.device(device):
        model = architecture.make().to(device).eval()
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):  # As drawn, some let only their biases through.
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    for parameter in model.parameters():
        if parameter.ndim == 1 or parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    if norms := [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:
            norm.train().momentum = 1.0
            norm.weight.uniform_(0.3, 0.6)  # Around a bias like this a unit is nearly linear, so a deep stack
            norm.bias.add_(0.5)  # does not amplify rounding as a freshly drawn one does.
        model(torch.randn(8, *architecture.inputs["pixel_values"].shape[1:], device=device))
    return model.eval()
