"""Runs the code on a page of the manual, in order, among small stand-ins for the files that it names."""

import contextlib
import multiprocessing
import os
import re
import shlex
import socket
import sys
import tempfile
import textwrap
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

import kilnrt
from kilnrt.cli import main
from kilnrt.dynamo import backend

ROOT = Path(__file__).parents[1]
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def blocks(page):
    """The language and the text of each fenced block."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(code)) for language, code in found]


def commands(code):
    return [words for line in code.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def _save(path, nodes, inputs, rank, weights=()):
    inputs = [make_tensor_value_info(name, kind, shape) for name, (kind, shape) in inputs.items()]
    graph = make_graph(nodes, "stand-in", inputs, [make_tensor_value_info("y", FLOAT, [None] * rank)], weights)
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=9), path)


def write_onnx(path, shape=("n", 3, "h", "w"), name="x", seed=0):
    """A convolution and a ReLU."""
    weight = np.random.RandomState(seed).randn(4, 3, 3, 3).astype("float32") / 5
    nodes = [make_node("Conv", [name, "weight"], ["c"], "conv", strides=[8, 8]), make_node("Relu", ["c"], ["y"])]
    _save(path, nodes, {name: (FLOAT, shape)}, 4, [onnx.numpy_helper.from_array(weight, "weight")])


def _write_resize(path):
    inputs = {"image": (FLOAT, (1, 3, "h", "w")), "sizes": (INT64, (4,))}
    _save(path, [make_node("Resize", ["image", "", "", "sizes"], ["y"], mode="linear")], inputs, 4)


def _write_voice(path):
    """It has a Piper voice's inputs."""
    inputs = {"input": (INT64, (1, "n")), "input_lengths": (INT64, (1,)), "scales": (FLOAT, (3,))}
    _save(path, [make_node("Cast", ["input"], ["y"], to=FLOAT)], inputs, 2)


def _write_paddle(folder):
    import paddle

    layer = paddle.nn.Conv2D(3, 4, 3, stride=8)
    layer.eval()
    paddle.jit.save(layer, f"{folder}inference", [paddle.static.InputSpec([None, 3, None, None], name="x")])


def _write_transformer(name):
    """transformers takes a folder of that name before the hub's model."""
    import transformers

    if "resnet" in name:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    else:
        config = transformers.BertConfig(vocab_size=99, hidden_size=24, intermediate_size=8, num_hidden_layers=1)
    transformers.AutoModel.from_config(config).save_pretrained(name)


def _write_batch(path):
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, x=np.random.rand(*_FIXED).astype("float32"))


def _write_kiln(path):
    write_onnx("model.onnx", _FIXED)
    kilnrt.compile("model.onnx", backends=["eager"]).save(path)


_FIXED = (1, 3, 48, 320)
_STAND_INS = {
    r"(?:det|rec)\.onnx": write_onnx,
    r"(?:model|resnet)\.onnx": lambda path: write_onnx(path, _FIXED),
    r"tuned\.onnx": lambda path: write_onnx(path, _FIXED, seed=1),
    r"resize\.onnx": _write_resize,
    r"en_US-[\w-]+\.onnx": _write_voice,
    r"(?<= )rec/": _write_paddle,
    r"(?<=hf:)[\w./-]+": _write_transformer,
    r"\b(?:a|b|inputs)\.npz": _write_batch,
    r"(?<=--data )\w+(?=/|\s|$)": lambda folder: [_write_batch(f"{folder}/{number}.npz") for number in range(8)],
    r"\bmodel\.kiln": _write_kiln,
}


def _run_command(words):
    sys.argv = words
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, f"{shlex.join(words)} ended with status {stop.code}"


@contextlib.contextmanager
def _own_ray_cluster():
    """Left to itself, Ray would start a cluster that looks for cloud services."""
    import ray_cluster

    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        ray_cluster.start(folder)
        try:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            ray_cluster.serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield
        finally:
            ray_cluster.ray.shutdown()


def _run(samples, folder, environment):
    os.environ.clear()
    os.environ |= environment | {"HF_HUB_OFFLINE": "1"}
    os.chdir(folder)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if "kilnrt" not in torch.compiler.list_backends():  # In a clone that is not installed.
        torch._dynamo.register_backend(backend, "kilnrt")
    torch.manual_seed(0)
    np.random.seed(0)
    text, names = "\n".join(code for _, code in samples), {"__name__": "__main__"}
    with _own_ray_cluster() if uses_ray(samples) else contextlib.nullcontext():
        for pattern, write in _STAND_INS.items():
            for name in set(re.findall(pattern, text)):
                write(name)
        for language, code in samples:
            try:
                if language == "python":
                    exec(compile(code, "sample", "exec"), names)
                for words in commands(code) if language == "sh" else ():
                    if words[0] == "kilnrt":
                        _run_command(words)
            except Exception:
                return f"{code}\n{traceback.format_exc()}"
    return None


def uses_ray(samples):
    return any(language == "python" and re.search(r"\bray\b|\bdeployment\b", code) for language, code in samples)


def run(samples, folder):
    """Gives what was printed. Samples register ops, so they get a process, forked from one that has torch imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kilnrt.api", "torch._dynamo", "onnx"])
    with ProcessPoolExecutor(1, context) as pool:
        failure = pool.submit(_run, samples, folder, dict(os.environ)).result()
    printed = (folder / "output.log").read_text()
    assert failure is None, f"{printed[-2000:]}\n{failure}"
    return printed
