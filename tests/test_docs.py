"""The examples and the manual that users are shown."""

import os
import re
import subprocess
import sys

import doc_samples
import pytest
from doc_samples import ROOT
from support import python

PAGES = ["README.md", *(f"docs/{n}.md" for n in ("reference", "ops", "profiling", "control-flow", "paddle"))]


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
