"""Models named by text: `package.module:factory` and `hf:NAME`."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from typing import Any

import torch
from torch import nn

from kilnrt.core.errors import CaptureError, summary
from kilnrt.core.extras import needs
from kilnrt.core.inputs import Input

_DEFAULT_LENGTH = 128


def is_factory(name: str) -> bool:
    return name.lower().startswith("hf:") or bool(re.fullmatch(r"[\w.]{2,}:[\w.]+", name))


def create(name: str) -> Any:
    try:
        return _pretrained(name[3:]) if name.lower().startswith("hf:") else _call_factory(name)
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(f"Could not load {name}: {summary(error)}") from error


def default_inputs(module: nn.Module) -> dict[str, Input] | None:
    """One image, or one sequence with its mask, for a transformers model."""
    main_input, config = getattr(module, "main_input_name", None), getattr(module, "config", None)
    if main_input == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return {main_input: Input((1, getattr(config, "num_channels", 3), height, width))}
    if main_input == "input_ids":
        names = ["input_ids", "attention_mask"] + ["decoder_input_ids"] * getattr(config, "is_encoder_decoder", 0)
        return {name: Input((1, _DEFAULT_LENGTH), torch.int64) for name in names}
    return None


def _call_factory(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # As `python -m` does, so that a file in this folder is found.
    try:
        found = pkgutil.resolve_name(name)
        return found if isinstance(found, nn.Module) else found()
    finally:
        sys.path.remove(os.getcwd())


def _pretrained(name: str) -> nn.Module:
    with needs("hf"):
        import transformers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    return architecture.from_pretrained(name, config=config, trust_remote_code=False).eval()
