"""PP-OCRv4, from Paddle and from ONNX files: one engine each, and the text that Paddle reads."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from downloads import pp_ocr
from support import backends_of, compile_on, python

import kilnrt

pytestmark = pytest.mark.pretrained
EXAMPLE = Path(__file__).parents[1] / "examples/read_text.py"
ocr = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
# The example's ranges, narrowed to what these lines need.
PAGES = kilnrt.Input(min_shape=(1, 3, 64, 64), opt_shape=(1, 3, 192, 512), max_shape=(1, 3, 192, 512))
STRIPS = kilnrt.Input(min_shape=(1, 3, 48, 64), opt_shape=(2, 3, 48, 320), max_shape=(3, 3, 48, 640))
OTHER_LINES = ["Cone 6, slow cooling"]


def read(detect, recognise, lines):
    return ocr.read_text(detect, recognise, ocr.render(lines), ocr.characters_of(pp_ocr("rec", "onnx")))


def test_paddle_itself_reads_the_rendered_lines():
    """So the other tests, which compare with the lines, compare with Paddle even where it is not installed."""
    inference = pytest.importorskip("paddle").inference

    def load(part):
        config = inference.Config(
            *(str(pp_ocr(part, "paddle") / f"inference.{end}") for end in ("pdmodel", "pdiparams"))
        )
        config.disable_mkldnn()
        predictor = inference.create_predictor(config)

        def run(x):
            predictor.get_input_handle("x").copy_from_cpu(x.copy())
            predictor.run()
            return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

        return run

    models = load("det"), load("rec")
    assert [read(*models, lines) for lines in (ocr.LINES, OTHER_LINES)] == [ocr.LINES, OTHER_LINES]


@pytest.mark.parametrize("part", ["det", "rec"])
def test_each_model_is_one_engine_with_dynamic_shapes(part):
    small = [kilnrt.Input(min_shape=(1, 3, 64, 64), max_shape=(2, 3, 128, 128), opt_shape=(2, 3, 96, 96))]
    inputs = small if part == "det" else [kilnrt.Input(min_shape=(1, 3, 48, 32), max_shape=(2, 3, 48, 96))]
    assert kilnrt.build_engine(pp_ocr(part, "paddle"), inputs)[1:4] == b"trt"


def test_the_example_reads_a_file_with_paddle_models(tmp_path):
    ocr.render(OTHER_LINES).convert("P").save(tmp_path / "page.png")
    (tmp_path / "keys.txt").write_text("\r\n".join(ocr.characters_of(pp_ocr("rec", "onnx"))), "utf-8-sig")
    done = python(
        EXAMPLE, pp_ocr("det", "paddle").parent, "--image", tmp_path / "page.png", "--characters", tmp_path / "keys.txt"
    )
    assert done.stdout.splitlines()[-1:] == OTHER_LINES, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["paddle", "onnx"])
def test_one_engine_each_reads_what_paddle_reads(form):
    # The detector loses about as much in TF32 as is allowed, so the planner may take it out of TF32.
    models = [
        compile_on("cuda", pp_ocr("det", form), [PAGES], repair=True),
        compile_on("cuda", pp_ocr("rec", form), [STRIPS], precision="fp16"),
    ]
    print(*(model.report for model in models), sep="\n")
    assert [backends_of(model.report) for model in models] == [["tensorrt"], ["tensorrt"]]
    assert [read(*models, lines) for lines in (ocr.LINES, OTHER_LINES)] == [ocr.LINES, OTHER_LINES]
