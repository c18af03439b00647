"""From the flags that people type, trtexec's among them, to a command's own."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from kilnrt.core.counterparts import advice_for
from kilnrt.core.errors import KilnError

RENAMED = {
    "useDLACore": "--dla-core",
    "builderOptimizationLevel": "--optimization-level",
    "timingCacheFile": "--timing-cache",
    "memPoolSize": "--workspace",
    "noCudaGraph": "--cuda-graphs=0",
    "duration": "--seconds",
}
PRECISIONS = {"fp32": "fp32", "fp16": "fp16", "bf16": "bf16", "int8": "int8", "fp8": "fp8", "best": "auto"}
ALWAYS_SO = ("useCudaGraph", "stronglyTyped", "noDataTransfers", "skipInference", "separateProfileRun")
COUNTERPARTS = {
    "calib": "Calibrate with --data, and keep the scales with --save-scales and --scales.",
    "layerPrecisions precisionConstraints": "Use --fp32-ops, with ops or the names of layers.",
    "inputIOFormats outputIOFormats": "Inputs and results keep the model's own types and layout.",
    "loadInputs": "Use `kilnrt run --input FILE.npz`.",
    "dumpOutput exportOutput": "Use `kilnrt run`, which takes --output FILE.npz.",
    "loadRefOutputs": "Every build is checked against the model. For your own inputs, use `kilnrt compare`.",
    "dumpProfile exportProfile": "Use `kilnrt profile`, which takes --output FILE.json.",
    "dumpLayerInfo exportLayerInfo": "Use `kilnrt inspect`, or `kilnrt build --dump-dir FOLDER`.",
    "iterations warmUp avgRuns percentile exportTimes": "Use `kilnrt bench`, which takes --seconds and --json.",
    "verbose": "The report gives the reason for every choice. `kilnrt build --dump-dir FOLDER` writes the networks.",
    "refitFromOnnx": "Use `kilnrt refit`.",
    "staticPlugins dynamicPlugins": "Plugins are declared in Python, with kilnrt.plugin.",
    "versionCompatible hardwareCompatibilityLevel": "A .kiln file is rebuilt where its engines do not fit.",
}
_FLAG = re.compile(r"(?:--|[\u2013\u2014]-?)([^\W\d][\w-]*)(=.*)?", re.DOTALL)  # A word processor joins the hyphens.


class WrongFlag(KilnError):
    """A flag that this command does not have, or cannot take with another."""


def translate(arguments: list[str], command: str, flags: Mapping[str, Collection[str]]) -> list[str]:
    """`flags` has those of each command. Letter case, hyphens and underscores make no difference to a flag."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = [word for argument in _rejoined(arguments[:end]) for word in _translated(argument, command, flags)]
    for flag, count in Counter(word.partition("=")[0] for word in words).items():
        if count > 1 and re.fullmatch("--(.*-)?shapes", flag):
            raise WrongFlag(f"{flag} is given twice. Put all the inputs in one, as in x:1x3x224x224,ids:1x128.")
    return _with_one_precision(words) + arguments[end:]


def _rejoined(arguments: list[str]) -> list[str]:
    """A shell splits `[1, 3]` and `x:1x3, y:2` at the space."""
    words: list[str] = []
    for argument in arguments:
        if words and re.search(r"[0-9\])],$", words[-1]) and not argument.startswith("-"):
            words[-1] += argument
        else:
            words.append(argument)
    return words


def _plain(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _translated(argument: str, command: str, flags: Mapping[str, Collection[str]]) -> Iterator[str]:
    if not (match := _FLAG.fullmatch(argument)):
        yield argument
        return
    typed, value = match[1], match[2] or ""
    theirs = (*RENAMED, *PRECISIONS, *ALWAYS_SO, *" ".join(COUNTERPARTS).split())
    name = next((name for name in theirs if _plain(name) == _plain(typed)), typed)
    if name in ALWAYS_SO:
        return
    if advice := advice_for(name, COUNTERPARTS):
        raise WrongFlag(f"There is no flag --{typed}. {advice}")
    ours = f"--precision={PRECISIONS[name]}" if name in PRECISIONS else RENAMED.get(name, f"--{typed}")
    flag, equals, fixed = ours.partition("=")
    homes = {other: own for other, names in flags.items() for own in names if _plain(own) == _plain(flag)}
    if homes and command not in homes:
        raise WrongFlag(f"`kilnrt {command}` has no flag --{typed}. It is for: {', '.join(homes)}.")
    if fixed and value:
        raise WrongFlag(f"--{typed} takes no value.")
    yield homes.get(command, flag) + equals + fixed + value


def _with_one_precision(words: list[str]) -> list[str]:
    """trtexec's precisions add up, so that --fp16 --int8 asks for INT8."""
    given = {word.removeprefix("--precision=") for word in words if word.startswith("--precision=")}
    if given & {"int8", "fp8", "auto"} and "fp16" in given:
        words = [word for word in words if word != "--precision=fp16"]
    if len({word for word in words if word.partition("=")[0] == "--precision"}) > 1:
        raise WrongFlag("Give one precision. With --precision auto, kilnrt chooses for each layer.")
    return words
