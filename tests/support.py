"""Models and shortcuts that several test files use."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import kilnrt


class Function(nn.Module):
    """A function as a model. It is given the modules or tensors named here before its own arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.names = function, list(members)
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(*(getattr(self, name) for name in self.names), *args, **kwargs)


@torch.library.custom_op("kilnrt_tests::shift", mutates_args=())
def shift(x: torch.Tensor, amount: int) -> torch.Tensor:
    assert x.is_contiguous()
    return x.roll(amount, -1)


@shift.register_fake
def _(x, amount):
    return torch.empty_like(x)


class CustomInTheMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = mlp(), mlp()

    def forward(self, x):
        return self.after(shift(self.before(x), 3))


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, width)).eval()


def trained_like(model):
    """Fresh biases, gains and statistics are all 0 or 1, which hides mistakes."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * 0.2)
    return model.eval()


def compile_on(device, model, inputs, **options):
    """Through TensorRT on a GPU, so that a test cannot pass by quietly using another plan."""
    return kilnrt.compile(model, inputs, device=device, **({"backends": ["tensorrt"], "repair": False} | options))


def backends_of(report):
    return [region.backend for region in report.regions]


def assert_close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def relative_error(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def python(*arguments, **settings):
    """Run Python in a new process that can import this folder's modules."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}, **settings)
