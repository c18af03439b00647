"""Inputs, batches and results as .npy and .npz files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnrt.core.errors import FileError, InputError, summary
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import user_path

if TYPE_CHECKING:
    from kilnrt import CompiledModel


def read_arrays(path: Path) -> Any:
    """A batch: a dict, or a list for an .npy or for arrays that `numpy.savez` was given without names."""
    import numpy as np

    advice = "Write it with numpy.save, or with numpy.savez for several inputs."
    try:
        with user_path(path).open("rb") as file:
            if not file.peek().startswith((b"\x93NUMPY", b"PK")):
                raise FileError(f"Cannot read {path} as .npy or .npz. {advice}")
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"Cannot read {path} as .npy or .npz: {summary(error)}") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise FileError(f"{path} is an archive, but not one of arrays. {advice}")
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[key] for key in unnamed] if arrays.keys() == set(unnamed) else arrays


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz, or an .npy for one array. `numpy.savez` would take an array named "file" for its own argument."""
    import numpy as np

    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise FileError(f"{path} can hold one array, and there are {len(arrays)}. End its name in .npz.")
    with atomic_write(path) as file:
        if is_single:
            return np.save(file, *arrays.values())
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def in_order(arrays: Any, fast: CompiledModel) -> list[Any]:
    names = [spec.name for spec in fast.signature.inputs]
    if isinstance(arrays, list) and len(arrays) == len(names):
        return arrays
    if isinstance(arrays, dict) and arrays.keys() == set(names):
        return [arrays[name] for name in names]
    held = f"{len(arrays)} unnamed array(s)" if isinstance(arrays, list) else ", ".join(arrays)
    raise InputError(f"The file holds {held}, but the model takes {', '.join(names)}.")


def batches(paths: list[Path] | None) -> Iterator[Any] | None:
    return map(read_arrays, batch_files(paths)) if paths else None


def batch_files(paths: list[Path] | None) -> list[Path]:
    """A folder stands for the .npz and .npy files in it, in the order of their names."""
    files = []
    for path in map(user_path, paths or ()):
        found = sorted(filter(_is_batch, path.iterdir())) if path.is_dir() else [path]
        if not found:
            raise FileError(f"The folder {path} holds no .npz or .npy file.")
        files += found
    return files


def _is_batch(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.name.startswith(".")
