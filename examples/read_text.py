"""Reads the text of an image with PP-OCR's detector and recogniser, from Paddle or ONNX files.

    python examples/read_text.py FOLDER [--image page.png] [--characters ppocr_keys_v1.txt]

FOLDER holds the two models, with "det" and "rec" in their names. Without an image, one is rendered.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

import kilnrt
from kilnrt import Dim, Input

LINES = ["Clay is fired in a kiln", "Glaze melts at 1280 degrees", "Open the door on Monday"]
MAX_SIDE, LINE_HEIGHT, MAX_WIDTH, MAX_BATCH = 960, 48, 1280, 4
PAGES = Input((1, 3, Dim("height", min=64, opt=192, max=MAX_SIDE), Dim("width", min=64, opt=512, max=MAX_SIDE)))
STRIPS = Input((Dim("lines", opt=3, max=MAX_BATCH), 3, LINE_HEIGHT, Dim("width", min=64, opt=480, max=MAX_WIDTH)))


def render(lines):
    image = Image.new("RGB", (512, 64 * len(lines)), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((24, 14 + 64 * row), line, "black", ImageFont.load_default(30))
    return image


def to_input(image, size):
    """PP-OCR takes blue, green and red, each from -1 to 1."""
    return np.asarray(image.resize(size, Image.BILINEAR), np.float32).transpose(2, 0, 1)[::-1] / 127.5 - 1


def find_lines(detect, image):
    """Upright boxes, from top to bottom. The detector marks each line's core, which is then widened."""
    shrink = min(1, MAX_SIDE / max(image.size))
    size = [max(64, round(side * shrink / 32) * 32) for side in image.size]
    chance = detect(to_input(image, size)[None])[0, 0]
    labels, _ = ndimage.label(chance > 0.3)
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if min(height, width) >= 3 and chance[rows, columns][labels[rows, columns] == label].mean() > 0.6:
            margin = 0.8 * height * width / (height + width)
            box = np.array([columns.start - margin, rows.start - margin, columns.stop + margin, rows.stop + margin])
            yield tuple((box.clip(0, size * 2) * (image.size * 2) / (size * 2)).round())


def read_lines(recognise, crops, characters):
    widths = [min(MAX_WIDTH, math.ceil(crop.width * LINE_HEIGHT / crop.height)) for crop in crops]
    batch = np.zeros((len(crops), 3, LINE_HEIGHT, max(64, math.ceil(max(widths) / 32) * 32)), np.float32)
    for strip, crop, width in zip(batch, crops, widths, strict=True):
        strip[..., :width] = to_input(crop, (width, LINE_HEIGHT))
    symbols = ["", *characters, " "]
    for best in recognise(batch).argmax(-1):
        yield "".join(symbols[index] for index in best[np.diff(best, prepend=-1) != 0])


def read_text(detect, recognise, image, characters):
    crops = [image.crop(box) for box in find_lines(detect, image)]
    batches = (crops[first : first + MAX_BATCH] for first in range(0, len(crops), MAX_BATCH))
    return [line for batch in batches for line in read_lines(recognise, batch, characters)]


def characters_of(path):
    """A file with one character a line, or an ONNX recogniser that carries such a list."""
    if path.suffix.lower() != ".onnx":
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).splitlines()
    import onnx

    return next((item.value.splitlines() for item in onnx.load(path).metadata_props if item.key == "character"), [])


def open_image(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--characters", type=Path, help="by default FOLDER's .txt file, or the ONNX model's own list")
    parser.add_argument("--precision", help="of the recogniser; PP-OCRv4's detector loses too much in fp16")
    given = parser.parse_args()
    models = sorted(path for path in given.folder.glob("*") if path.is_dir() or path.suffix.lower() == ".onnx")
    detector, recogniser = (next((path for path in models if part in path.name), None) for part in ("det", "rec"))
    if not detector or not recogniser:
        parser.error(f'{given.folder} must hold two Paddle folders or .onnx files, with "det" and "rec" in their names')
    listing = given.characters or next(given.folder.glob("*.txt"), recogniser)
    if not listing.is_file() or not (characters := characters_of(listing)):
        parser.error("give the recogniser's list of characters with --characters")
    image = open_image(given.image) if given.image else render(LINES)

    detect = kilnrt.compile(detector, [PAGES])
    recognise = kilnrt.compile(recogniser, [STRIPS], precision=given.precision)
    print(detect.report, recognise.report, sep="\n\n", end="\n\n")
    print(*read_text(detect, recognise, image, characters), sep="\n")


if __name__ == "__main__":
    main()
