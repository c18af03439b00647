"""The benchmark's models: published architectures, with seeded random weights."""

import torch
import transformers
from torch import nn

LENGTH = 128
# The seven rows that kilnrt is measured on first, as (model, batch).
MAIN_ROWS = [("resnet50", 1), ("bert", 1), ("gpt2", 1), ("vit", 1), ("resnet50", 32), ("bert", 32), ("vit", 32)]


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


MODELS = {
    "resnet50": lambda: _vision(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))),
    "bert": lambda: _text(transformers.BertModel(transformers.BertConfig())),
    "gpt2": lambda: _text(transformers.GPT2Model(transformers.GPT2Config(use_cache=False))),
    "vit": lambda: _vision(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))),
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
        if name.endswith("layer.2.normalization"):
            module.weight.mul_(0.2)  # As after training. At full gain, residual branches amplify rounding tenfold.
    model.eval()
    if norms := [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]:
        for norm in norms:  # Without real statistics, activations overflow FP16.
            norm.train().momentum = 1.0
        model(draw(16).to(device))
    return model.eval(), lambda batch: draw(batch).to(device)
