"""`torch.compile(model, backend="kilnrt")`. torch finds `backend` by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from kilnrt.core.options import Options
from kilnrt.dynamo.runner import Runner


def backend(
    module: fx.GraphModule, examples: Sequence[Any], mode: str = "", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Takes one graph between two breaks. `options` are the keywords of `kilnrt.compile`, and `frozen_weights`."""
    keywords = {"cuda_graphs": not mode.endswith("no-cudagraphs"), **(options or {})}
    frozen = bool(keywords.pop("frozen_weights", False))
    Options.parse(**{name: keywords[name] for name in keywords.keys() - {"device", "on_event", "progress"}})
    return Runner(module, examples, keywords, frozen).run
