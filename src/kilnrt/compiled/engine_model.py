"""A model that is TensorRT engines alone. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kilnrt.core.device import Device
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.core.errors import KilnError
from kilnrt.core.extras import install_command
from kilnrt.core.signature import Signature, Sizes
from kilnrt.core.synthetic import Fill, draw
from kilnrt.profiler.engines import profile_engines
from kilnrt.reports.profile import Profile
from kilnrt.reports.report import Report
from kilnrt.runtime.driver_arrays import DriverArrays
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.host import on_host
from kilnrt.runtime.libraries import returned
from kilnrt.runtime.model import Model


class EngineModel(Model):
    """What `kilnrt.load` gives for a plain engine, and for a `.kiln` file where torch is not installed."""

    def __init__(
        self,
        signature: Signature,
        report: Report,
        state: dict[str, Any],
        executor: Executor,
        device: Device,
        fills: Sequence[Fill],
    ) -> None:
        super().__init__(signature, report, state, executor, device)
        self._fills = fills

    def call_flat(self, leaves: list[Any], out: Sequence[Any] | None = None) -> list[Any]:
        if isinstance(self._arrays, DriverArrays):
            return self._arrays.serve(super().call_flat, leaves, out)
        return super().call_flat(leaves, out)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where a call's time goes, by TensorRT's layers. With no arguments, the inputs are synthetic."""
        return self.profile_flat(self.signature.bind(args, kwargs) if args or kwargs else None)

    def profile_flat(self, leaves: list[Any] | None) -> Profile:
        signature, arrays = self.signature, self._arrays
        leaves = self.synthetic_inputs(signature.corner("opt")) if leaves is None else leaves
        given = [arrays.adopt(leaf, spec.name) for leaf, spec in zip(leaves, signature.inputs, strict=True)]
        given += self.state.values()
        held = [on_host(array, arrays) for array in given] if signature.reads_values else []
        sizes = signature.resolve(((layout.shape, layout.dtype) for layout in map(arrays.layout, given)), held)
        return profile_engines(self, [arrays.moved(array, to_host=False) for array in given], sizes)

    def save(self, *_: Any, **__: Any) -> None:
        raise KilnError(_ONLY_RUNS)

    def refit(self, *_: Any, **__: Any) -> None:
        raise KilnError(_ONLY_RUNS)

    def drawn(self, sizes: Sizes, seed: int) -> list[Any]:
        """The synthetic inputs and state of a seed."""
        arrays = self._arrays
        specs, drawn = self.signature.inputs + self.signature.state, draw(self.signature, self._fills, sizes, seed)
        return [
            arrays.moved(arrays.from_host(values.astype(numpy_dtype(dtype))), spec.on_host)
            for (values, dtype), spec in zip(drawn, specs, strict=True)
        ]

    def _synthetic(self, sizes: Sizes) -> list[Any]:
        return self.drawn(sizes, 0)

    def _returned(self, results: list[Any], leaves: list[Any]) -> list[Any]:
        return returned(results, leaves, self._arrays)


_ONLY_RUNS = (
    "A plain engine, or a .kiln file that was loaded without torch, can only be run. To save or refit a model, "
    f"compile it or load its .kiln file where torch is installed: {install_command('torch')}"
)
