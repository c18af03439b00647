"""Errors that a user can cause. Each message says what failed, where, and what to try."""

from collections.abc import Iterator
from contextlib import contextmanager


class KilnError(Exception):
    """The base of every error that kilnrt raises for a user's mistake."""


class InputError(KilnError):
    """An argument does not fit what the model was compiled for."""


class CaptureError(KilnError):
    """The model could not be read or turned into a graph."""


class BuildError(KilnError):
    """A back end could not build, load or run its part of the model."""


class VerificationError(KilnError):
    """A program does not give the source model's answers."""


class RefitError(KilnError):
    """New weights were refused. The model is as it was."""


class FileError(KilnError):
    """A file could not be read or written."""


def summary(error: BaseException) -> str:
    """The part of an error that fits in a report: ours whole, another library's first line."""
    if isinstance(error, KilnError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:400]}"


@contextmanager
def blaming_inputs(model: str = "The model") -> Iterator[None]:
    """Around a call with a user's data, on which the model's own ops may raise."""
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(f"{model} fails on these inputs: {summary(error)}") from error
