"""What precision="auto" loses on trained classifiers, on labelled data that neither calibration nor the search saw.

    python benchmarks/accuracy.py text SST2        # A folder with dev.tsv and test.tsv: a sentence, a tab, 0 or 1.
    python benchmarks/accuracy.py images VAL       # Imagenette's or ImageNet's, with a folder for each WordNet id.

SST-2 is by Socher et al. (2013). Imagenette is Jeremy Howard's selection from ImageNet (Deng et al., 2009).
"""

import argparse
import contextlib
import json
import math
import random
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from models import FirstResult
from PIL import Image, ImageOps
from quiet import quiet

import kilnrt
from kilnrt.core.events import PhaseFinished, PhaseStarted
from kilnrt.planner.timing import interleaved_ms

BATCH, LENGTH, SIDE = 32, 64, 224
MODELS = {
    "text": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "images": "google/vit-base-patch16-224",
}
IMAGENETTE = {
    "n01440764": 0, "n02102040": 217, "n02979186": 482, "n03000684": 491, "n03028079": 497,
    "n03394916": 566, "n03417042": 569, "n03425413": 571, "n03445777": 574, "n03888257": 701,
}  # fmt: skip


class Sentences(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, mask).logits


def text(name, folder, device):
    """The model, the samples that kilnrt gets, and those that it never sees. Labels are the last of each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(file):
        sentences, labels = zip(*(line.split("\t") for line in (folder / file).read_text().splitlines()), strict=True)
        tokens = tokenizer(list(sentences), padding="max_length", max_length=LENGTH, truncation=True)
        columns = tokens["input_ids"], tokens["attention_mask"], list(map(int, labels))
        return [torch.tensor(column, device=device) for column in columns]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    return Sentences(model), read("dev.tsv"), read("test.tsv")


def images(name, folder, device):
    """Half of the images each, drawn at random."""
    ids = sorted(path.name for path in folder.iterdir() if path.is_dir())
    classes = IMAGENETTE if set(ids) <= IMAGENETTE.keys() else {key: index for index, key in enumerate(ids)}
    random.Random(0).shuffle(files := sorted(folder.glob("*/*.JPEG")))
    settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    mean, spread = (torch.tensor(settings[key], device=device)[:, None, None] for key in ("image_mean", "image_std"))

    def read(paths):
        pixels = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE)) for path in paths])
        x = (torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2).contiguous() / 255 - mean) / spread
        return [x, torch.tensor([classes[path.parent.name] for path in paths], device=device)]

    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    return FirstResult(model, "pixel_values"), read(files[::2]), read(files[1::2])


def top1(logits, batch):
    return (logits.argmax(1) == batch[-1]).float().mean()


def is_right(model, samples):
    """For each sample. The last batch is filled up with the first samples."""
    *inputs, labels = samples
    rows = torch.arange(math.ceil(len(labels) / BATCH) * BATCH) % len(labels)
    guesses = torch.cat([model(*(x[chosen] for x in inputs)).argmax(1) for chosen in rows.split(BATCH)])
    return (guesses[: len(labels)] == labels).float()


def quiet_while_choosing():
    held = contextlib.ExitStack()

    def listen(event):
        if isinstance(event, PhaseStarted | PhaseFinished) and event.name == "time precisions":
            held.enter_context(quiet()) if isinstance(event, PhaseStarted) else held.close()

    return listen


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="Another name on Hugging Face, or a folder.")
    parser.add_argument("--tolerance", type=float, default=0.005)
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--device", default="cuda")
    given = parser.parse_args()
    name = given.model or MODELS[given.task]
    model, seen, unseen = {"text": text, "images": images}[given.task](name, given.folder, given.device)
    model = model.to(given.device).eval()
    data = [batch for batch in zip(*(column.split(BATCH) for column in seen), strict=True) if len(batch[0]) == BATCH]
    example, settings, start = data[0][:-1], {"backends": given.backends, "device": given.device}, time.perf_counter()
    budget = {"data": data, "metric": top1, "tolerance": given.tolerance, "on_event": quiet_while_choosing()}
    fast = kilnrt.compile(model, example, precision="auto", cache=False, **budget, **settings)
    seconds = time.perf_counter() - start
    print(fast.report, flush=True)

    before, after = is_right(model, unseen), is_right(fast, unseen)
    drops = (before - after) * 100  # Paired, so only the samples whose verdict changes widen the interval.
    loss, reach = float(drops.mean()), 1.96 * float(drops.std()) / len(drops) ** 0.5
    result = {
        "model": name,
        "precision": fast.report.precision,
        "given_samples": len(data) * BATCH,
        "unseen_samples": len(drops),
        "source_accuracy": round(float(before.mean()) * 100, 2),
        "accuracy": round(float(after.mean()) * 100, 2),
        "points_lost": round(loss, 2),
        "interval_95": [round(loss - reach, 2), round(loss + reach, 2)],
        "compile_seconds": round(seconds),
    }
    print(json.dumps(result), flush=True)

    half = kilnrt.compile(model, example, precision="fp16", **settings)
    with quiet():
        times = interleaved_ms(
            {"auto_ms": lambda: fast(*example), "fp16_ms": lambda: half(*example)}, example[0].device
        )
    print(json.dumps(times | {"speedup": times["fp16_ms"] / times["auto_ms"], "device": fast.report.device}))


if __name__ == "__main__":
    main()
