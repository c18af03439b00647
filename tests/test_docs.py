"""The examples that users are shown."""

import re
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parents[1]


@pytest.mark.pretrained
def test_the_demo(tmp_path):
    done = python(ROOT / "examples/sentence_similarity.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert re.search(r"made hard\?\n +0\.\d\d +Clay is fired", done.stdout)
    assert (tmp_path / "minilm.engine").read_bytes()[1:4] == b"trt" and (tmp_path / "minilm.kiln").is_file()


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{n}.md" for n in ("reference", "ops", "profiling", "control-flow"))]
)
def test_the_code_on_a_page_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    done = python("-c", "\n".join(blocks), cwd=tmp_path)
    assert blocks and done.returncode == 0, done.stderr
