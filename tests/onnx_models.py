"""Small ONNX models written as text, and the trained ones that the tests download."""

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw


def parse(graph, opset=18, domains="", **weights):
    """`graph` is in ONNX's text syntax, and may be followed by functions."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]>\n{graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return model


def in_onnxruntime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])
    feeds = {info.name: x.cpu().numpy() for info, x in zip(session.get_inputs(), inputs, strict=True)}
    results = tuple(map(torch.from_numpy, session.run(None, feeds)))
    return results[0] if len(results) == 1 else results


def ops_of(report):
    return {op.removeprefix("aten.").split(".default")[0] for region in report.regions for op in region.ops}


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def piper():
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def text_image(batch, channels, height, width, page=0):
    """On noise a detector finds nothing, and its error would mean nothing."""
    image = Image.new("L", (width, height), 255)
    for top in range(4, max(height - 40, 5), 64):
        ImageDraw.Draw(image).text((8, top), f"Line {top} of page {page}", fill=0, font_size=32)
    return (torch.from_numpy(np.array(image)) / 127.5 - 1).repeat(batch, channels, 1, 1)
