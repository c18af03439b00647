"""`kilnrt doctor`."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from importlib import import_module
from importlib.util import find_spec

import kilnrt
from kilnrt.cli import common
from kilnrt.core.errors import summary
from kilnrt.core.extras import install_command
from kilnrt.reports.table import table
from kilnrt.reports.text import printable


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    detail: str
    fix: str = ""


def doctor(json: common.Json = False) -> None:
    """Show what works on this machine, and how to fix the rest."""
    with common.results_only_on_stdout():
        findings = [*_platform(), _tensorrt(), *_extras()]
    rows = [(subject, "yes" if works else "no", detail) for subject, works, detail, _ in map(astuple, findings)]
    fixes = "".join(f"\n  {printable(f'{f.subject}: {f.fix}')}" for f in findings if not f.works)
    text = table(("", "works", "detail"), rows) + (f"\n\nTo fix{fixes}" if fixes else "")
    common.show(json, {"findings": list(map(asdict, findings))}, text)


def _platform() -> Iterator[Finding]:
    from kilnrt.core import cuda

    yield Finding("kilnrt", True, f"{kilnrt.__version__} on Python {platform.python_version()}")
    torch = import_module("torch") if find_spec("torch") else None
    detail = torch.__version__ if torch else "not installed, so only TensorRT programs and engines can be run"
    yield Finding("PyTorch", bool(torch), detail, install_command("torch"))
    gpus = [str(kilnrt.Device(gpu_id=index).record()) for index in range(cuda.gpu_count())]
    if not gpus:
        fix = "Install an NVIDIA driver and check CUDA_VISIBLE_DEVICES. In Docker, pass --gpus all."
        yield Finding("GPU", False, "none found, so models run in PyTorch on the CPU", fix)
    elif torch and not torch.cuda.is_available():
        fix = f"Install a torch that is built for CUDA {cuda.driver_version()} or older."
        yield Finding("GPU", False, f"this torch cannot use {gpus[0]}", fix)
    else:
        yield Finding("GPU", True, f"{'; '.join(gpus)}; the driver supports CUDA {cuda.driver_version()}")


def _tensorrt() -> Finding:
    from kilnrt.runtime.tensorrt_library import INSTALL_HINT, find_library

    try:
        return Finding(
            "TensorRT", True, f"{find_library()} {_try_an_engine() if find_spec('torch') else 'is installed'}"
        )
    except kilnrt.KilnError as error:
        return Finding("TensorRT", False, summary(error), f"Use a release that supports this machine. {INSTALL_HINT}")


def _try_an_engine() -> str:
    """A release can install and build, and still refuse this GPU."""
    import torch

    kilnrt.build_engine(torch.nn.Linear(8, 8), (torch.ones(2, 8),), cache=False, progress=False)
    return (
        "built, ran and verified an engine" if torch.cuda.is_available() else "built an engine; running it needs a GPU"
    )


def _extras() -> Iterator[Finding]:
    compiler = shutil.which("cc") or shutil.which("gcc")
    ready = bool(find_spec("triton") and compiler)
    detail = f"Triton is {'installed' if find_spec('triton') else 'missing'}, the C compiler is {compiler or 'missing'}"
    yield Finding("Triton kernels", ready, detail, "Install gcc, and a CUDA build of torch, which brings Triton.")
    for subject, package, fix in (
        ("ONNX files", "onnx_ir", install_command("onnx")),
        ("ONNX's reference", "onnxruntime", "pip install onnxruntime"),
        ("hf: models", "transformers", install_command("hf")),
    ):
        found = bool(find_spec(package))
        yield Finding(subject, found, f"{package} is {'installed' if found else 'missing'}", fix)
