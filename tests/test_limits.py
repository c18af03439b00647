"""Input past a limit is refused by its name, and input at it works. benchmarks/refusals.py has the times."""

import re
from pathlib import Path

import pytest
from refusals import CASES, X
from support import assert_close

import kilnrt
from kilnrt.core import limits


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(name, tmp_path):
    limit, make = CASES[name]
    with pytest.raises(kilnrt.KilnError, match=re.escape(f"limit of {limit.most:,} {limit.what}")):
        make(tmp_path, limit.most + 1)()


@pytest.mark.parametrize("name", ["nested ONNX functions", "nested modules"])
def test_a_model_nested_to_the_limit_works(name, tmp_path):
    limit, make = CASES[name]
    make(tmp_path, limit.most)(device="cpu").save(tmp_path / "saved.kiln")
    assert_close(kilnrt.load(tmp_path / "saved.kiln", device="cpu")(X - 2), (X - 2).relu())


@pytest.mark.parametrize("name", ["nested arguments", "axes"])
def test_inputs_at_the_limit_work(name, tmp_path):
    limit, make = CASES[name]
    make(tmp_path, limit.most)().save(tmp_path / "saved.kiln")
    assert len(kilnrt.load(tmp_path / "saved.kiln", device="cpu").signature.inputs) == 1


def test_the_page_states_every_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    stated = {(int(most.replace(",", "")), what) for most, what in re.findall(r"^\| ([\d,]+) (.+?) \|", page, re.M)}
    assert stated == {(item.most, item.what) for item in vars(limits).values() if isinstance(item, limits.Limit)}
