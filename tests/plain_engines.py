"""Engines made with TensorRT's own API, as another tool would make them. Nothing here imports torch."""

import json

import numpy as np

from kilnrt.runtime.tensorrt_library import find_library

MATRIX = np.random.default_rng(0).integers(-4, 5, (8, 8)).astype(np.float16)


def _built(define, *profiles, flags=()):
    library = find_library()
    trt = library.trt
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    for name, layer in define(trt, network).items():
        layer.name, layer.get_output(0).name = f"{name} layer", name
        network.mark_output(layer.get_output(0))
    for fill in profiles:
        fill(profile := builder.create_optimization_profile())
        config.add_optimization_profile(profile)
    for flag in flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise library.failure("could not build the engine")
    return bytes(plan)


def two_profiles():
    """Gives `x @ MATRIX` and `x + y`, for 1 to 4 rows and for 8 to 16."""

    def define(trt, network):
        x, y = (network.add_input(name, trt.float16, (-1, 8)) for name in ("x:0", "y/in"))
        matrix, plain = network.add_constant(MATRIX.shape, MATRIX).get_output(0), trt.MatrixOperation.NONE
        return {
            "product": network.add_matrix_multiply(x, plain, matrix, plain),
            "sum": network.add_elementwise(x, y, trt.ElementWiseOperation.SUM),
        }

    def rows(*counts):
        return lambda profile: [profile.set_shape(name, *((n, 8) for n in counts)) for name in ("x:0", "y/in")]

    return _built(define, rows(1, 2, 4), rows(8, 12, 16))


def scaling():
    """Gives `x * MATRIX`."""

    def define(trt, network):
        x, matrix = network.add_input("x", trt.float16, (8, 8)), network.add_constant(MATRIX.shape, MATRIX)
        return {"y": network.add_elementwise(x, matrix.get_output(0), trt.ElementWiseOperation.PROD)}

    return _built(define)


def product(flags):
    """Gives `x @ np.tile(MATRIX, (8, 8))`."""
    weights = np.tile(MATRIX, (8, 8))

    def define(trt, network):
        x, matrix = network.add_input("x", trt.float16, (64, 64)), network.add_constant(weights.shape, weights)
        plain = trt.MatrixOperation.NONE
        return {"y": network.add_matrix_multiply(x, plain, matrix.get_output(0), plain)}

    return _built(define, flags=flags)


def window():
    """Gives `x[: size[0], : size[1]]`."""

    def define(trt, network):
        layer = network.add_slice(network.add_input("x", trt.float32, (8, 8)), (0, 0), (1, 1), (1, 1))
        layer.set_input(2, network.add_input("size", trt.int32, (2,)))
        return {"y": layer}

    return _built(define, lambda profile: profile.set_shape_input("size", (1, 1), (4, 4), (8, 8)))


def as_ultralytics_writes(plan):
    header = json.dumps({"task": "detect", "imgsz": [640, 640]}).encode()
    return len(header).to_bytes(4, "little") + header + plan
