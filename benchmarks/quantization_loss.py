"""What each calibration loses on a trained sentence encoder. It needs no GPU, and times nothing."""

import random
import re
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import kilnrt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
AFTER_GELU = [f"encoder.layer.{number}.output.dense" for number in range(6)]
ROWS = [
    *(("int8", method, 0.5, ()) for method in ("max", "percentile", "mse", "entropy")),
    ("int8", "max", 0, ()),
    ("int8", "max", 0, AFTER_GELU),
    ("int8", "max", 0.5, AFTER_GELU),
    ("fp8", "max", 0, ()),
]


def batches(count=12, size=8):
    """Sentences of Python's own reference, which every installation has."""
    sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{60,140}\.", " ".join(" ".join(topics.values()).split()))))
    random.Random(0).shuffle(sentences)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    settings = {"padding": "max_length", "max_length": 24, "truncation": True, "return_tensors": "pt"}
    return [dict(tokenizer(sentences[n * size : (n + 1) * size], **settings)) for n in range(count)]


if __name__ == "__main__":
    model, data = AutoModel.from_pretrained(NAME).eval(), batches()
    for precision, method, smoothing, kept in ROWS:
        settings = {"calibration": kilnrt.Calibration(method, smoothing=smoothing), "fp32_ops": kept}
        fast = kilnrt.compile(model, data=data, precision=precision, tolerance=torch.inf, device="cpu", **settings)
        print(f"{method}, smoothing {smoothing}, {len(kept)} layers kept. {fast.report.notes[-1]}", flush=True)
