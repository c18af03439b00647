"""The examples and the manual that users are shown."""

import os
import re
import subprocess
import sys

import doc_samples
import pytest
from doc_samples import ROOT
from support import python

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def runnable(page):
    """Of a shell's lines, those of `kilnrt` run. The others install packages or take minutes."""
    blocks = doc_samples.blocks(page)
    return [
        (kind, code) for kind, code in blocks if kind == "python" or (kind == "sh" and re.search("(?m)^kilnrt ", code))
    ]


def differences(printed):
    return [float(number) for number in re.findall(r"largest difference (\S+)", printed)]


@pytest.mark.pretrained
def test_the_demo(tmp_path):
    done = python(ROOT / "examples/sentence_similarity.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert re.search(r"made hard\?\n +0\.\d\d +Clay is fired", done.stdout)
    assert (tmp_path / "minilm.engine").read_bytes()[1:4] == b"trt" and (tmp_path / "minilm.kiln").is_file()


def test_the_port_from_torch_tensorrt(tmp_path):
    printed = doc_samples.run([("python", (ROOT / "examples/from_torch_tensorrt.py").read_text())], tmp_path)
    assert "fp16" in printed and len(differences(printed)) == 3 and max(differences(printed)) < 5e-3


def test_the_port_from_paddle(tmp_path):
    pytest.importorskip("paddle")
    printed = doc_samples.run([("python", (ROOT / "examples/from_paddle.py").read_text())], tmp_path)
    assert printed.count("=1..4, 3]") == 2 and max(differences(printed)) < 1e-5


def test_the_port_from_trtexec(tmp_path):
    doc_samples.write_onnx(tmp_path / "my net.onnx", ("batch", 3, 224, 224), "input")
    (tmp_path / "kilnrt").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m kilnrt "$@"\n')
    (tmp_path / "kilnrt").chmod(0o755)
    settings = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, "text": True}
    printed = subprocess.check_output([ROOT / "examples/from_trtexec.sh", "my net.onnx"], **settings)
    assert "[5, 3, 224, 224]" in printed and (tmp_path / "model.engine").read_bytes()[1:4] == b"trt"


@pytest.mark.parametrize("page", filter(runnable, PAGES))
def test_the_code_on_a_page_runs(page, tmp_path):
    samples = runnable(page)
    if doc_samples.uses_ray(samples):
        pytest.importorskip("ray")
    if any("paddle" in code or " rec/" in code for _, code in samples):
        pytest.importorskip("paddle")
    doc_samples.run(samples, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_no_code_escapes_the_tests(page):
    for language, code in doc_samples.blocks(page):
        assert language in ("python", "sh") or not re.search(r"(?m)^(kilnrt [a-z]|import )|kilnrt\.\w+\(", code), code


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_points_to_exists(page):
    text = (ROOT / page).read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target
    for path in re.findall(r"(?<![\w/.])(?:benchmarks|examples|scripts|tests)/[\w/]+(?:\.\w+)?", text):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page}" not in (ROOT / "README.md").read_text()] == []
