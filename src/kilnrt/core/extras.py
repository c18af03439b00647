"""The optional parts of the wheel, and what a user is told when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from kilnrt.core.errors import KilnError

EXTRAS = {
    "hf": "An hf: model",
    "onnx": "An ONNX model",
    "paddle": "A Paddle file",
    "ray": "Ray Serve",
    "rtx": "TensorRT for RTX",
    "tensorrt": "Classic TensorRT",
    "torch": "Anything but running TensorRT engines",
}


class MissingExtra(KilnError, ImportError):
    """A package that one of the extras brings is not installed."""


def install_command(extra: str) -> str:
    return f"pip install 'kilnrt[{extra}]'"


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Goes around the imports of an extra's packages. "torch" minds torch alone, so it can go around anything."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra == "torch" and (error.name or "").partition(".")[0] != "torch":
            raise
        missing = f"{EXTRAS[extra]} needs {error.name or 'a package'}, which is not installed"
        raise MissingExtra(f"{missing}. Run: {install_command(extra)}", name=error.name) from None
