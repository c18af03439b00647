"""Torch-TensorRT's usual steps, in kilnrt: compile for a range of batch sizes in FP16, save, load and call."""

import torch
from torch import nn

import kilnrt

device = "cuda" if torch.cuda.is_available() else "cpu"
features = nn.Sequential(nn.Conv2d(3, 16, 7, stride=4), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
model = nn.Sequential(features, nn.Flatten(), nn.Linear(16, 10)).eval().to(device)

images = kilnrt.Input(min_shape=[1, 3, 224, 224], opt_shape=[4, 3, 224, 224], max_shape=[8, 3, 224, 224])
fast = kilnrt.compile(model, inputs=[images], precision=torch.half)  # In place of enabled_precisions={torch.half}.
print(fast.report)

fast.save("classifier.kiln")  # The file keeps the range, so saving takes no inputs.
loaded = kilnrt.load("classifier.kiln")

for batch in (1, 5, 8):
    x = torch.randn(batch, 3, 224, 224, device=device)  # FP32 as before, with no .half().
    with torch.no_grad():
        print(f"batch {batch}: largest difference {(loaded(x) - model(x)).abs().max():.1e}")
