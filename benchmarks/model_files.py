"""Times trained ONNX and Paddle models beside TensorRT's own parser: `python benchmarks/model_files.py`.

The files are in FP32, and the parser always multiplies in TF32, so torch is set to allow that too.
The parser cannot serve Piper, whose length depends on the data. With torch's default settings, its engines are timed
beside kilnrt's eager plan.
"""

import sys
from functools import partial
from pathlib import Path

from latency import command_line, measure

sys.path.append(str(Path(__file__).parents[1] / "tests"))

_IMAGES = {"det": (3, 640, 640), "rec": (3, 48, 320)}
_PHONEMES = 64
_RUNNERS = ["kilnrt", "kilnrt-fp16", "tensorrt-onnx"]
ENTRIES = [
    *(("minilm", 1, runner) for runner in [*_RUNNERS, "kilnrt-fp16-pytorch"]),
    *(("ocr-det", 1, runner) for runner in ("kilnrt", "tensorrt-onnx", "kilnrt-paddle")),  # It loses too much in FP16.
    *(("ocr-rec", 8, runner) for runner in [*_RUNNERS, "kilnrt-paddle"]),
    *(("piper", 1, runner) for runner in ("kilnrt-tensorrt", "kilnrt-eager")),
]


def prepare(backends, name, batch, runner):
    import onnx_models
    import torch
    from downloads import pp_ocr
    from runners import compiled, parsed

    torch.set_float32_matmul_precision("highest" if name == "piper" else "high")
    torch.manual_seed(0)
    if name == "minilm":
        path, mask = onnx_models.minilm(), (torch.arange(128) < 100).long().repeat(batch, 1)
        inputs = [(torch.randint(0, 30000, mask.shape), mask, mask * 0) for _ in range(4)]
    elif name == "piper":
        path, length, no_noise = onnx_models.piper(), torch.tensor([_PHONEMES]), torch.tensor([0.0, 1.0, 0.0])
        inputs = [(torch.randint(1, 130, (batch, _PHONEMES)), length, no_noise) for _ in range(4)]
    else:
        path = pp_ocr(part := name.removeprefix("ocr-"), "onnx")
        inputs = [(onnx_models.text_image(batch, *_IMAGES[part], seed),) for seed in range(4)]
    options = {"precision": "fp16" if "fp16" in runner else None}
    if chosen := [runner.removeprefix("kilnrt-")] if name == "piper" else backends:
        options["backends"] = chosen
    if runner == "tensorrt-onnx":
        build = partial(parsed, Path(path).read_bytes())
    elif name == "piper":
        build = partial(_with_any_phonemes, compiled(**options), path)
    else:
        source = pp_ocr(part, "paddle") if "paddle" in runner else _minilm_in_pytorch() if "pytorch" in runner else path
        build = partial(compiled(**options), source)
    truth = onnx_models.in_onnxruntime(path, *inputs[1])
    return build, [tuple(x.cuda() for x in given) for given in inputs], truth.cuda(), {"results": truth.numel()}


def _with_any_phonemes(build, path, ids, length, _):
    """Compiled with the voice's usual noise. The calls have none, so that they can be compared."""
    import torch

    import kilnrt

    phonemes = kilnrt.Dim("phonemes", min=8, opt=_PHONEMES, max=96)
    return build(path, kilnrt.Input((1, phonemes), example=ids), length, torch.tensor([0.667, 1.0, 0.8]).cuda())


def _minilm_in_pytorch():
    import transformers
    from support import Function

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return Function(lambda model, ids, mask, types: model(ids, mask, types)[0], model=model.cuda())


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("models", nargs="*", help="minilm, ocr-det, ocr-rec or piper; the default is all")
    parser.add_argument("--backends", nargs="+", help="kilnrt's, which are all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - {name for name, *_ in ENTRIES}:
        parser.error(f"there is no model {unknown.pop()}")
    entries = [entry for entry in ENTRIES if entry[0] in arguments.models or not arguments.models]
    measure(partial(prepare, arguments.backends), entries, arguments)
