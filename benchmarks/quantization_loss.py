"""What each calibration loses on a trained sentence encoder. It needs no GPU, and times nothing."""

import random
import re
from pydoc_data.topics import topics

from transformers import AutoModel, AutoTokenizer

import kilnrt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
AFTER_GELU = [f"encoder.layer.{number}.output.dense" for number in range(6)]
ROWS = [
    *(("int8", {"method": method}, ()) for method in ("max", "percentile", "mse", "entropy")),
    *(("int8", settings, AFTER_GELU) for settings in ({"smoothing": 0, "centring": False}, {"centring": False}, {})),
    *(("fp8", settings, ()) for settings in ({"centring": False}, {})),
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
    for precision, settings, kept in ROWS:
        options = {"calibration": kilnrt.Calibration(**settings), "fp32_ops": kept, "tolerance": 1}
        fast = kilnrt.compile(
            model, data=data, precision=precision, device="cpu", time_budget=0, cache=False, **options
        )
        print(f"{settings}, {len(kept)} layers kept. {fast.report.notes[-1]}", flush=True)
