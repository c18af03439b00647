"""Makes the `.kiln` files that later releases must still load. On a GPU, run: python tests/kept_files.py

Run it once for each new format version, and never for an old one. The weights come from a formula, so that the
tests can make each source model again.
"""

import io
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import torch
from torch import nn

import kilnrt
from kilnrt.artifact.manifest import FORMAT_VERSION

FOLDER = Path(__file__).parent
BATCH = kilnrt.Dim("batch", min=1, opt=2, max=5)


def waves(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).double().square().sin().float().reshape(shape)


def filled(model):
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.copy_(waves(*tensor.shape) / tensor.shape[-1] ** 0.5)
    return model.eval()


class Flow(nn.Module):
    """A branch, a loop, a size that depends on the data, a buffer that it writes to, and nested results."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        chosen = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: x[:, :4].cos(), (x,))
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        _, looped = torch.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y.tanh() + 1), (start, chosen))
        return {"y": looped * self.calls, "rest": ((x[:, 0] > 0).nonzero(), x.shape[0])}


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 8), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(torch.cond(x.sum() > 0, torch.sin, torch.cos, (hidden,))).sigmoid()


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


_EAGER = {"backends": ["eager"]}  # Or a GPU would try every plan on loading.
_TENSORRT = {"backends": ["tensorrt"], "min_block_size": 1}
# Each file's model, device and options, and the back ends of its steps.
RECIPES = {
    "eager": (Flow, "cpu", _EAGER, {"eager"}),
    "int8": (layers, "cpu", _EAGER | {"precision": "int8", "data": [waves(5, 16) * 3, waves(1, 16)]}, {"eager"}),
    "no_gpu": (layers, "cpu", _TENSORRT | {"require_full_compilation": True, "precision": "fp16"}, {"tensorrt"}),
    "tensorrt": (Gate, "cuda", _TENSORRT | {"torch_executed_ops": ["sigmoid"]}, {"tensorrt", "eager"}),
    "fused": (layers, "cuda", {"backends": ["fused"], "precision": "fp16", "time_budget": 5}, {"fused"}),
}


def archive_of(version):
    return FOLDER / f"format_{version}.txz"


def made(name):
    """The file's bytes, without the path of this checkout."""
    model, device, options, _ = RECIPES[name]
    inputs = [kilnrt.Input((BATCH, 16))]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        kilnrt.compile(filled(model()), inputs, device=device, cache=False, **options).save(path := Path(folder, name))
        with zipfile.ZipFile(path) as saved, zipfile.ZipFile(result := io.BytesIO(), "w") as kept:
            for member in saved.infolist():
                content, is_text = saved.read(member), member.filename.endswith(".json")
                kept.writestr(member.filename, content.replace(f"{FOLDER}/".encode(), b"") if is_text else content)
    return result.getvalue()


def pack(files, path):
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{name}.kiln")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    pack({name: made(name) for name in RECIPES}, sys.argv[1] if sys.argv[1:] else archive_of(FORMAT_VERSION))
