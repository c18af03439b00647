"""Models named by text: `package.module:factory`, `folder/file.py:factory` and `hf:NAME`."""

from __future__ import annotations

import operator
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from kilnrt.core.errors import CaptureError, summary
from kilnrt.core.extras import needs
from kilnrt.core.inputs import Input
from kilnrt.core.spellings import user_path

_DEFAULT_LENGTH = 128


def is_factory(name: str) -> bool:
    return name.lower().startswith("hf:") or bool(re.fullmatch(r"(?:.+\.py|[\w.]{2,}):[\w.]+", name))


def create(name: str) -> Any:
    try:
        return _pretrained(os.path.expanduser(name[3:])) if name.lower().startswith("hf:") else _call_factory(name)
    except CaptureError:
        raise
    except (Exception, SystemExit) as error:  # A script may read our flags as its own, and exit.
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
    """What a factory makes is ours, so it is put in eval mode. Nobody could do that for `torchvision.models:vgg11`."""
    module, _, attribute = name.rpartition(":")
    file = user_path(module).absolute() if module.endswith(".py") else None
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)  # As `python` does, so that the files beside it are found.
    try:
        home = import_module(file.stem if file else module)
        if file and not file.samefile(home.__file__ or ""):
            raise CaptureError(f"Python already has another module named {file.stem!r}. Rename {module}.")
        found = operator.attrgetter(attribute)(home)
        made = found() if isinstance(found, type) or not hasattr(found, "eval") else found
        if made is not found and hasattr(made, "eval") and not isinstance(made, fx.GraphModule):
            made.eval()
        return made
    finally:
        sys.path.remove(folder)


def _pretrained(name: str) -> nn.Module:
    with needs("hf"):
        import transformers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    architecture = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    return architecture.from_pretrained(name, config=config, trust_remote_code=False).eval()
