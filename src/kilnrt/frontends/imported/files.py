"""Tells what a file is when it is not the model that it should be."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kilnrt.core.errors import CaptureError
from kilnrt.core.spellings import user_path

_SIGNS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data that it stands for. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "is a web page. Download the raw file instead",
    rb"PK\x03\x04": "is a zip archive, as PyTorch checkpoints are. For one of those, give the module that loads it",
    rb"\x1f\x8b\x08": "is compressed with gzip. Unpack it first",
    rb"(?s).{257}ustar[\x00 ]": "is a tar archive. Unpack it first",
    rb"\x80[\x02-\x05][\x95\x8a}c\]]": "is a pickle, which kilnrt never reads since that can run code",
    rb'(?s).{4}\x00{4}\{"': "is a safetensors file, which holds weights but no graph",
    rb"GGUF": "is a GGUF file",
    rb"[a-z]trt": "is a TensorRT engine",
    rb"(?s).{4}TFL3": "is a TensorFlow Lite model",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own format. Give the .onnx file that it was made from",
    rb"\x89HDF": "is an HDF5 file, as Keras models are",
}


def open_model(path: str | os.PathLike[str], what: str) -> Path:
    """Raises unless `path` could be `what`, such as "an ONNX model"."""
    path = user_path(path)
    head = _head(path, what)
    if not head:
        raise CaptureError(f"{path} is empty, but should be {what}. Its download or export may have failed.")
    for sign, finding in _SIGNS.items():
        if re.match(sign, head):
            raise CaptureError(f"{path} should be {what}, but it {finding}.")
    return path


def refuse_pointer(path: Path, what: str) -> None:
    """For raw data, which may begin with any bytes at all."""
    sign, finding = next(iter(_SIGNS.items()))
    if re.match(sign, _head(path, what)):
        raise CaptureError(f"{path} should be {what}, but it {finding}.")


def _head(path: Path, what: str) -> bytes:
    if not os.path.isfile(path):
        found = "is not a plain file" if os.path.exists(path) else "does not exist"
        raise CaptureError(f"{path} {found}, but should be {what}.")
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise CaptureError(f"{path} cannot be read: {error.strerror}.") from None
