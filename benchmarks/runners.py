"""kilnrt and its peers. Each takes a fresh input and returns an output that the caller owns."""

import tempfile
from pathlib import Path

import filelock
import torch

import kilnrt
from kilnrt.core.events import PhaseFinished, PhaseStarted

_TIMING = filelock.FileLock(Path(tempfile.gettempdir()) / "kilnrt-benchmark.lock")
_STOPWATCH_STAGES = ("tune kernels", "time plans", "time precisions")


def _take_turns(event):
    """Compilations run side by side, but only one at a time may use the GPU as a stopwatch."""
    if isinstance(event, PhaseStarted | PhaseFinished) and event.name in _STOPWATCH_STAGES:
        _TIMING.acquire() if isinstance(event, PhaseStarted) else _TIMING.release()


def compiled(**options):
    return lambda model, *inputs: kilnrt.compile(model, inputs, cache=False, on_event=_take_turns, **options)


def auto(model, x):
    """With the default tolerance, on batches that are drawn as the benchmark's are."""
    data = [(torch.randn_like(x) if x.is_floating_point() else torch.randint_like(x, 30000),) for _ in range(4)]
    return compiled(precision="auto", data=data, backends=["fused", "eager"])(model, x)


def _graphed(function, *examples):
    static = [example.clone() for example in examples]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(*static)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function(*static)

    def call(*inputs, alive=function):
        for buffer, given in zip(static, inputs, strict=True):
            buffer.copy_(given)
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
    function = torch.compile(model, mode=mode)
    for _ in range(4):
        function(x)
    return lambda x: function(x).clone()


def tensorrt_onnx(model, x):
    exported = torch.onnx.export(model, (x,), dynamo=True, opset_version=20, verbose=False)
    return parsed(exported.model_proto.SerializeToString(), x)


def parsed(onnx_bytes, *examples):
    """TensorRT's own parser, built for the examples' shapes alone."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(onnx_bytes), parser.get_error(0)
    for index, example in enumerate(examples):
        network.get_input(index).shape = tuple(example.shape)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, builder.create_builder_config()))
    context = engine.create_execution_context()
    names = list(map(engine.get_tensor_name, range(len(examples) + 1)))
    dtype = torch.half if engine.get_tensor_dtype(names[-1]) == trt.float16 else torch.float
    output = torch.empty(tuple(context.get_tensor_shape(names[-1])), dtype=dtype, device="cuda")

    def run(*inputs, alive=(logger, runtime, engine)):
        for name, tensor in zip(names, (*inputs, output), strict=True):
            context.set_tensor_address(name, tensor.data_ptr())
        assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        return output

    return _graphed(run, *examples)


RUNNERS = {
    "kilnrt": compiled(),
    "kilnrt-auto": auto,
    "kilnrt-fused": compiled(backends="fused"),
    "kilnrt-tensorrt": compiled(backends="tensorrt"),
    "eager-graph": eager_graph,
    "torch-compile": torch_compile,
    "torch-compile-max": lambda model, x: torch_compile(model, x, "max-autotune"),
    "tensorrt-onnx": tensorrt_onnx,
    "other-tensorrt-onnx": tensorrt_onnx,
}
DEFAULT_RUNNERS = ["kilnrt", "eager-graph", "torch-compile", "tensorrt-onnx"]
# max-autotune takes minutes to compile, and has been seen to help on this row alone.
MAX_AUTOTUNE_ROWS = [("bert", 1)]
AUTO_ROWS = [("bert", 32), ("vit_b_16", 32)]
