"""Errors that a user can cause. Each message says what failed, where, and what to try."""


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
