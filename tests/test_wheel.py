"""kilnrt as users get it: installed from a wheel or a git URL, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from kilnrt.core.extras import EXTRAS

ROOT = Path(__file__).parents[1]
OFFLINE = "--no-index", "--no-build-isolation", "--quiet"
README_JOB = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
INSTALLED = """
import sys, torch, kilnrt
assert kilnrt.__file__.startswith(sys.prefix), kilnrt.__file__
"""
BY_ENTRY_POINT = """
import sys, torch
from kilnrt.core.events import PlanChosen
events, layer, x = [], torch.nn.Linear(4, 4), torch.ones(2, 4)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(layer, backend="kilnrt", options={"on_event": events.append})(x), layer(x))
assert any(isinstance(event, PlanChosen) for event in events)
"""
WITHOUT_EXTRAS = """
import json, pathlib, kilnrt.serving
for name in ("m.onnx", "m.pdmodel", "m.pdiparams"):
    pathlib.Path(name).write_bytes(b"\\n\\0")
def refusal(job):
    try:
        job()
    except kilnrt.KilnError as error:
        return str(error)
engine = refusal(lambda: kilnrt.build_engine(torch.nn.ReLU(), (torch.ones(2),)))
print(json.dumps([
    ("onnx", refusal(lambda: kilnrt.compile("m.onnx"))),
    ("onnx", refusal(lambda: kilnrt.onnx_op)),
    ("paddle", refusal(lambda: kilnrt.compile("m.pdmodel"))),
    ("hf", refusal(lambda: kilnrt.compile("hf:some/model"))),
    ("ray", refusal(lambda: kilnrt.serving.deployment("model.kiln"))),
    ("rtx", engine),
    ("tensorrt", engine),
]))
"""


WITHOUT_TORCH = """
import importlib.util, sys, kilnrt
assert importlib.util.find_spec("torch") is None and kilnrt.__file__.startswith(sys.prefix)
for job in (lambda: kilnrt.compile, lambda: kilnrt.load("model.kiln", device="cpu")):
    try:
        job()
    except kilnrt.KilnError as error:
        print(error)
"""


def run(*command, cwd):
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("GIT_")}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=own | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "clone/src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


def environment(folder, *left_out):
    """A new virtual environment with links to this one's packages, so that nothing is downloaded."""
    venv.create(folder / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("kilnrt", "__", *left_out)):
            (packages / entry.name).symlink_to(entry)
    return folder / "venv/bin/python"


def test_every_extra_can_be_asked_for():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() == {*EXTRAS, "dev"}


def test_installed_from_a_wheel_with_torch_and_without(checkout, tmp_path):
    sources = {str(path.relative_to(checkout / "src")) for path in (checkout / "src").rglob("*") if path.is_file()}
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", checkout, cwd=tmp_path)
    shutil.rmtree(checkout)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources
    python = environment(tmp_path)
    run(python, "-m", "pip", "install", *OFFLINE, "--no-compile", f"{wheel}[rtx,onnx,paddle,hf]", cwd=tmp_path)
    run(python, "-c", BY_ENTRY_POINT + INSTALLED + README_JOB, cwd=tmp_path)
    assert "median" in run(python.with_name("kilnrt"), "bench", "model.kiln", "--seconds", "0", cwd=tmp_path)

    python = environment(tmp_path / "server", "torch", "functorch", "triton", "sympy")
    run(python, "-m", "pip", "install", *OFFLINE, "--no-compile", f"{wheel}[rtx]", cwd=tmp_path)
    assert run(python, "-c", WITHOUT_TORCH, cwd=tmp_path).count("pip install 'kilnrt[torch]'") == 2
    assert "batch" in run(python.with_name("kilnrt"), "inspect", "model.kiln", cwd=tmp_path)
    assert "kilnrt[torch]" in run(python.with_name("kilnrt"), "doctor", cwd=tmp_path)


def test_installed_from_a_git_url_with_no_extra(checkout, tmp_path):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*author, "commit", "--message", "Test")):
        run("git", *command, cwd=checkout)
    python = environment(tmp_path, "onnx", "paddle", "google", "protobuf", "transformers", "ray", "tensorrt")
    run(python, "-m", "pip", "install", *OFFLINE, "--no-compile", f"git+{checkout.as_uri()}", cwd=tmp_path)
    shutil.rmtree(checkout)
    refusals = json.loads(run(python, "-c", INSTALLED + README_JOB + WITHOUT_EXTRAS, cwd=tmp_path).splitlines()[-1])
    assert (tmp_path / "model.kiln").is_file() and {extra for extra, _ in refusals} == EXTRAS.keys() - {"torch"}
    for extra, message in refusals:
        assert f"pip install 'kilnrt[{extra}]'" in message
