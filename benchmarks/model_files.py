"""Times trained ONNX and Paddle models beside TensorRT's own parser: `python benchmarks/model_files.py`.

The files are in FP32, and the parser always multiplies in TF32, so torch is set to allow that too.
"""

import sys
from functools import partial
from pathlib import Path

from latency import command_line, measure

sys.path.append(str(Path(__file__).parents[1] / "tests"))

_IMAGES = {"det": (3, 640, 640), "rec": (3, 48, 320)}
_RUNNERS = ["kilnrt", "kilnrt-fp16", "tensorrt-onnx"]
ENTRIES = [
    *(("minilm", 1, runner) for runner in [*_RUNNERS, "kilnrt-fp16-pytorch"]),
    *((*row, runner) for row in (("ocr-det", 1), ("ocr-rec", 8)) for runner in [*_RUNNERS, "kilnrt-paddle"]),
]


def _minilm_in_pytorch():
    import transformers
    from support import Function

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return Function(lambda model, ids, mask, types: model(ids, mask, types)[0], model=model.cuda())


def prepare(name, batch, runner):
    import onnxruntime
    import torch
    from downloads import pp_ocr
    from huggingface_hub import hf_hub_download
    from runners import compiled, parsed

    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    if name == "minilm":
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        mask = (torch.arange(128) < 100).long().repeat(batch, 1)
        inputs = [(torch.randint(0, 30000, mask.shape), mask, mask * 0) for _ in range(4)]
    else:
        path = pp_ocr(part := name.removeprefix("ocr-"), "onnx")
        inputs = [(_text_image(batch, *_IMAGES[part], seed),) for seed in range(4)]
    session = onnxruntime.InferenceSession(path)
    (truth,) = session.run(None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs[1], strict=True)})
    if runner == "tensorrt-onnx":
        build = partial(parsed, path.read_bytes())
    else:
        source = pp_ocr(part, "paddle") if "paddle" in runner else _minilm_in_pytorch() if "pytorch" in runner else path
        build = partial(compiled(precision="fp16" if "fp16" in runner else None), source)
    return build, [tuple(x.cuda() for x in given) for given in inputs], torch.from_numpy(truth).cuda(), {}


def _text_image(batch, channels, height, width, seed):
    """On noise the detector finds nothing, and its error would mean nothing."""
    import numpy as np
    import torch
    from PIL import Image, ImageDraw

    image = Image.new("L", (width, height), 255)
    for top in range(4, height - 40, 64):
        ImageDraw.Draw(image).text((8, top), f"Line {top} of page {seed}", fill=0, font_size=32)
    return (torch.from_numpy(np.array(image)) / 127.5 - 1).repeat(batch, channels, 1, 1)


if __name__ == "__main__":
    measure(prepare, ENTRIES, command_line(__doc__).parse_args())
