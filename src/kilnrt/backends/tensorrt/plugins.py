"""An op as a TensorRT plugin."""

from __future__ import annotations

from typing import Any

import numpy as np

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.core.errors import BuildError
from kilnrt.ir.nodes import arguments, is_tensor, tensors
from kilnrt.runtime.tensorrt_library import Library

_FIELD_TYPES = ("FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32", "INT64")


def plugin(op: Any, name: str, version: str = "1", namespace: str = "", **fields: Any) -> None:
    """Run `op` as the `IPluginV3` of this name, whose creator must be in TensorRT's plugin registry.

    The op's tensors are the plugin's inputs. Each field that the creator declares is taken from `fields`, or else
    from the op's argument of the same name.
    """

    def creator(library: Library) -> Any:
        return library.trt.get_plugin_registry().get_creator(name, version, namespace)

    def needs(library: Library) -> str | None:
        if not hasattr(library.trt.INetworkDefinition, "add_plugin_v3"):
            return f"it is the plugin {name}, and {library} has no plugins"
        if not isinstance(creator(library), library.trt.IPluginCreatorV3One):
            return f"no IPluginV3 {name} of version {version} is in TensorRT's plugin registry"
        return None

    @converter(op, needs=needs)
    def convert(net: Network, *args: Any, **kwargs: Any) -> Value | list[Value]:
        trt, maker, given = net.trt, creator(net.library), arguments(net.node) | fields
        wanted = [field for field in maker.field_names if given.get(field.name) is not None]
        data = net.shared(("plugin", net.node), lambda: [_field_data(field, given[field.name]) for field in wanted])
        collection = trt.PluginFieldCollection(
            [trt.PluginField(f.name, d, f.type) for f, d in zip(wanted, data, strict=True)]
        )
        made = maker.create_plugin(name, collection, trt.TensorRTPhase.BUILD)
        if made is None:
            raise net.library.failure(f"could not create the plugin {name}")
        inputs = [x.tensor for x in (*args, *kwargs.values()) if isinstance(x, Value)]
        layer = net.layer("plugin_v3", inputs, [], net.shared(("plugin object", net.node), lambda: made))
        results = [net.output(layer, tensor.dtype, index) for index, tensor in enumerate(tensors(net.node))]
        return results[0] if is_tensor(net.node) else results


def _field_data(field: Any, setting: Any) -> Any:
    if isinstance(setting, str):
        return np.frombuffer(setting.encode() + b"\0", np.byte)
    if field.type.name not in _FIELD_TYPES:
        raise BuildError(f"the plugin's field {field.name!r} has the type {field.type.name}, which is no number")
    return np.array(setting, field.type.name.lower(), ndmin=1)
