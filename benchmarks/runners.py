"""kilnrt and its peers. Each takes a fresh input and returns an output that the caller owns."""

import tempfile
from pathlib import Path

import filelock
import torch

import kilnrt
from kilnrt.core.events import PhaseFinished, PhaseStarted

_TIMING = filelock.FileLock(Path(tempfile.gettempdir()) / "kilnrt-benchmark.lock")


def _take_turns(event):
    """Compilations run side by side, but only one at a time may use the GPU as a stopwatch."""
    if isinstance(event, PhaseStarted | PhaseFinished) and event.name in ("tune kernels", "time plans"):
        _TIMING.acquire() if isinstance(event, PhaseStarted) else _TIMING.release()


def _kilnrt(backends=None):
    return lambda model, x: kilnrt.compile(model, (x,), backends=backends, cache=False, on_event=_take_turns)


def _graphed(function, example):
    static = example.clone()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(static)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function(static)

    def call(x, alive=function):
        static.copy_(x)
        graph.replay()
        return output.clone()

    return call


def eager_graph(model, x):
    torch.backends.cudnn.benchmark = True
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    return _graphed(model, x)


def torch_compile(model, x, mode="reduce-overhead"):
    if x.ndim == 4:
        model = model.to(memory_format=torch.channels_last)
    compiled = torch.compile(model, mode=mode)
    for _ in range(4):
        compiled(x)
    return lambda x: compiled(x).clone()


def tensorrt_onnx(model, x):
    import tensorrt_rtx as trt

    exported = torch.onnx.export(model, (x,), dynamo=True, opset_version=20, verbose=False)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(exported.model_proto.SerializeToString()), parser.get_error(0)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, builder.create_builder_config()))
    context = engine.create_execution_context()
    input_name, output_name = map(engine.get_tensor_name, range(2))
    output = torch.empty(tuple(context.get_tensor_shape(output_name)), dtype=torch.half, device="cuda")

    def run(x, alive=(logger, runtime, engine)):
        context.set_tensor_address(input_name, x.data_ptr())
        context.set_tensor_address(output_name, output.data_ptr())
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        return output

    return _graphed(run, x)


RUNNERS = {
    "kilnrt": _kilnrt(),
    "kilnrt-fused": _kilnrt("fused"),
    "kilnrt-tensorrt": _kilnrt("tensorrt"),
    "eager-graph": eager_graph,
    "torch-compile": torch_compile,
    "torch-compile-max": lambda model, x: torch_compile(model, x, "max-autotune"),
    "tensorrt-onnx": tensorrt_onnx,
}
DEFAULT_RUNNERS = ["kilnrt", "eager-graph", "torch-compile", "tensorrt-onnx"]
