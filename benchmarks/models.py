"""The benchmark's models: published architectures, with seeded random weights."""

import torch
import transformers
from torch import nn

LENGTH = 128
# The seven rows that kilnrt is measured on first, as (model, batch).
MAIN_ROWS = [
    ("resnet50", 1),
    ("bert", 1),
    ("gpt2", 1),
    ("vit_b_16", 1),
    ("resnet50", 32),
    ("bert", 32),
    ("vit_b_16", 32),
]
# Architectures that the tile heuristics were not fitted to.
FURTHER_ROWS = [("llama", 1), ("t5", 1), ("minilm", 1), ("mobilenet", 1), ("convnext", 1)]


class FirstResult(nn.Module):
    """One tensor in and one out, which every runner can take."""

    def __init__(self, model, *input_names):
        super().__init__()
        self.model, self.input_names = model, input_names

    def forward(self, x):
        return self.model(**dict.fromkeys(self.input_names, x))[0]


def _text(model, *more_inputs):
    return FirstResult(model, "input_ids", *more_inputs), lambda batch: torch.randint(0, 30000, (batch, LENGTH))


def _vision(model):
    return FirstResult(model, "pixel_values"), lambda batch: torch.randn(batch, 3, 224, 224)


def _torchvision_vit():
    import torchvision

    model = torchvision.models.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # It starts as zeros.
    return model, lambda batch: torch.randn(batch, 3, 224, 224)


_SMOLLM2_135M = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip
_MINILM_L6 = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
MODELS = {
    "resnet50": lambda: _vision(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))),
    "bert": lambda: _text(transformers.BertModel(transformers.BertConfig())),
    "gpt2": lambda: _text(transformers.GPT2Model(transformers.GPT2Config(use_cache=False))),
    "vit": lambda: _vision(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))),
    "vit_b_16": _torchvision_vit,
    "llama": lambda: _text(transformers.LlamaModel(transformers.LlamaConfig(**_SMOLLM2_135M, use_cache=False))),
    "t5": lambda: _text(transformers.T5Model(transformers.T5Config(use_cache=False)), "decoder_input_ids"),
    "minilm": lambda: _text(transformers.BertModel(transformers.BertConfig(**_MINILM_L6))),
    "mobilenet": lambda: _vision(
        transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    ),
    "convnext": lambda: _vision(
        transformers.ConvNextForImageClassification(transformers.ConvNextConfig(num_labels=1000))
    ),
}


@torch.no_grad()
def create(name, device):
    """The FP32 model, and a function that draws an input for a batch size."""
    torch.manual_seed(0)
    with torch.device(device):
        model, draw = MODELS[name]()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and gains start as 0 and 1, which hides mistakes.
            parameter.add_(torch.randn_like(parameter) * 0.05)
    for name, module in model.named_modules():
        if name.endswith(("layer.2.normalization", "reduce_1x1.normalization")):
            module.weight.mul_(0.2)  # As after training. At full gain, residual branches amplify rounding tenfold.
    model.eval()
    if norms := [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:  # Without real statistics, activations overflow FP16.
            norm.train().momentum = 1.0
        model(draw(16).to(device))
    return model.eval(), lambda batch: draw(batch).to(device)
