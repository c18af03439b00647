"""Reads new weights, in whatever form they come, and checks them against the source's."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import nn

from kilnrt.core.errors import FileError, InputError, RefitError, summary
from kilnrt.core.spellings import user_path
from kilnrt.frontends import source as sources
from kilnrt.frontends.exported import ExportedModule
from kilnrt.frontends.imported.catalog import catalog_of
from kilnrt.frontends.imported.files import refuse_pointer
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.catalog import Catalog, digest, identity
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import to_tensor

_WRAPPERS = ("module.", "_orig_mod.")  # What DistributedDataParallel and torch.compile put before each name.
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pdparams", ".pkl")
_LISTED = 5


@dataclass(frozen=True)
class Given:
    """`tensors` are by their first names in the catalog. `model` is the model file that they came from, if any.

    `outdated` says why the compiled graph does not hold for them.
    """

    tensors: dict[str, torch.Tensor]
    model: Model | None
    outdated: str | None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read(weights: Any, catalog: Catalog) -> Given:
    found = weights if isinstance(weights, Mapping) else _opened(weights)
    model, outdated = found if isinstance(found, Model) else None, None
    if model:
        other = catalog_of(model)
        if other.structure != catalog.structure:
            raise RefitError(
                f"{model.name} has another structure than the compiled model: not only its weights differ, but also "
                "its ops, their settings or a weight's shape. Compile it instead."
            )
        # Both list the weights in use first, in the same order.
        pairs = zip(catalog.tensors.items(), other.tensors.items(), strict=False)
        found = {key: model.weights[theirs] for (key, own), (theirs, entry) in pairs if own.shape == entry.shape}
        outdated = None if other.constants == catalog.constants else "constants in the model's code differ"
    tensors = _checked(found, catalog)
    for key, before in catalog.pinned.items():
        tensor = tensors.get(catalog.tensors[key].first)
        if tensor is not None and digest(tensor.to(getattr(torch, catalog.tensors[key].dtype))) != before:
            outdated = outdated or f"the value of {key!r} is built into the graph"
    return Given(tensors, model, outdated)


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(f"{name!r:.120}" for name in list(names)[:_LISTED]) + more


def _opened(weights: Any) -> Any:
    """A mapping of tensors, or a model file's `Model`."""
    if isinstance(weights, str | os.PathLike):
        path = user_path(weights)
        if files := _safetensors_in(path):
            return {key: tensor for file in files for key, tensor in _load(file).items()}
        if path.suffix.lower() in _PICKLES:
            raise RefitError(
                f"{path} is a pickle, which kilnrt never reads since that can run code. Pass its state dict, or save "
                "that as safetensors."
            )
    elif not isinstance(weights, tuple | list) and not hasattr(weights, "state_dict") and not hasattr(weights, "graph"):
        raise RefitError(f"refit takes a state dict, a safetensors file or a model, not {weights!r:.80}.")
    module = sources.open_module(weights)
    if isinstance(module, Model):
        return module
    if isinstance(module, nn.Module):
        return (module.root if isinstance(module, ExportedModule) else module).state_dict()
    return module.state_dict()


def _safetensors_in(path: Path) -> list[Path]:
    """One file, the shards that an index lists, or those in a folder."""
    if os.path.isdir(path):
        return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".safetensors")
    if not path.name.lower().endswith(".safetensors.index.json"):
        return [path] * (path.suffix.lower() == ".safetensors")
    try:
        shards = msgspec.convert(json.loads(path.read_bytes()), _Index).weight_map.values()
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FileError(f"Cannot read {path}: {summary(error)}") from error
    return [path.parent / Path(name).name for name in dict.fromkeys(shards)]


def _load(path: Path) -> dict[str, torch.Tensor]:
    refuse_pointer(path, "a safetensors file")
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot read the weights in {path}: {summary(error)}") from error


def _checked(given: Mapping[Any, Any], catalog: Catalog) -> dict[str, torch.Tensor]:
    if not given:
        raise RefitError("There are no weights to take.")
    named = [(_known_name(key, array, catalog), array) for key, array in given.items()]
    if unknown := [key for key, _ in named if key not in catalog.tensors]:
        raise RefitError(f"The model has no tensor named {listed(unknown)}. {_hint(unknown[0], catalog)}")
    tensors: dict[str, torch.Tensor] = {}
    for key, array in named:
        entry, tensor = catalog.tensors[key], _tensor(key, array)
        if tensor.shape != entry.shape:
            raise RefitError(f"{key!r} has the shape {list(tensor.shape)}, but the model's has {list(entry.shape)}.")
        own = getattr(torch, entry.dtype)
        if (tensor.is_floating_point(), tensor.is_complex()) != (own.is_floating_point, own.is_complex):
            raise RefitError(f"{key!r} is {dtype_name(tensor.dtype)}, but the model's is {entry.dtype}.")
        first = tensors.setdefault(entry.first, tensor)
        if identity(first) != identity(tensor) and not torch.equal(first, tensor.to(first)):
            ties = [name for name, other in catalog.tensors.items() if other.first == entry.first]
            raise RefitError(f"{listed(ties)} are one tensor in the model, but are given different values.")
    return tensors


def _known_name(key: Any, array: Any, catalog: Catalog) -> str:
    """A Paddle layer's state dict has other names than its program, but each tensor knows that one too."""
    spellings = [key := str(key)]
    while (wrapper := next((w for w in _WRAPPERS if key.startswith(w)), None)) is not None:
        spellings.append(key := key.removeprefix(wrapper))
    return next((name for name in (*spellings, str(getattr(array, "name", None))) if name in catalog.tensors), key)


def _tensor(key: str, array: Any) -> torch.Tensor:
    try:
        tensor = to_tensor(array, key)
    except InputError as error:
        raise RefitError(str(error).replace("The input", "The weight")) from None
    if tensor.is_meta:
        raise RefitError(f"{key!r} is on the meta device, so it has no values.")
    return tensor


def _hint(name: str, catalog: Catalog) -> str:
    if "lora_" in name:
        return "Merge the adapter into the weights first."
    if close := difflib.get_close_matches(name, catalog.tensors, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"It has {listed(catalog.tensors)}." if catalog.tensors else "It has no weights."
