"""The table printer."""

from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from kilnrt import KilnError
from kilnrt.reports.table import column, table, tabulate
from kilnrt.reports.text import trimmed, with_prefix


@dataclass
class Item:
    name: str = column(fit="trim")
    size: int | None = None
    depth: int = 0
    remark: str = column(default="", fit="trim", spare=1)
    secret: str = column(default="", hidden=True)


TREE = [Item("a", 5), Item("a1", 1, 1), Item("a2", 4, 1), Item("a2x", 4, 2, secret="Needle"), Item("b", 9), Item("c")]


def names(text):
    return [line.split()[0] for line in text.splitlines()[1:]]


def test_rows_are_indented_and_numbers_aligned():
    assert tabulate(TREE, width=200).splitlines() == [
        "  name     size",
        "  a           5",
        "    a1        1",
        "    a2        4",
        "      a2x     4",
        "  b           9",
        "  c           -",
    ]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"sort": "size"}, "b a a2 a2x a1 c"),
        ({"sort": "size", "top": 2, "depth": 1}, "b a a2 a1"),
        ({"top": 1}, "a a1"),
        ({"depth": 0}, "a b c"),
        ({"match": "needle"}, "a a2 a2x"),
        ({"match": "A2"}, "a a2 a2x"),
        ({"match": "nowhere"}, ""),
    ],
)
def test_options_keep_the_tree_whole(options, wanted):
    assert names(tabulate(TREE, **options)) == wanted.split()


def test_columns_and_widths_can_be_chosen():
    assert tabulate(TREE[3:4], columns=["size", "secret"], widths={"secret": 4}).split() == [
        "size",
        "sec…",
        "4",
        "Nee…",
    ]


@pytest.mark.parametrize("options", [{"sort": "x"}, {"columns": ["x"]}, {"widths": {"name": 0}}, {"top": -1}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(KilnError, match=r"no column 'x'|must be a whole number"):
        tabulate(TREE, **options)


def test_a_name_loses_the_end_that_says_less():
    paths = [f"model.encoder.layers.{n}.{part}" for n in (1, 2) for part in ("query", "key")]
    assert trimmed(paths, [10] * 4) == ["…s.1.query", "…ers.1.key", "…s.2.query", "…ers.2.key"]
    kernels = [f"{name}_kernel<float, 128, 4>(Params)" for name in ("gelu", "softmax")]
    assert trimmed(kernels, [10] * 2) == ["gelu_kern…", "softmax_k…"]
    layers = [f"encoder.layers.{n}.attention.output" for n in (1, 2)]
    assert trimmed(layers, [12] * 2) == ["…ayers.1.at…", "…ayers.2.at…"]


def test_spare_columns_go_before_names_become_unreadable(monkeypatch):
    rows = [Item("n" * 40, 1, remark="r" * 40)]
    monkeypatch.setenv("COLUMNS", "200")
    assert "r" * 40 in tabulate(rows)
    monkeypatch.setenv("COLUMNS", "50")
    assert tabulate(rows).split() == ["name", "size", "n" * 40, "1"]


def test_a_long_reason_wraps_and_loses_nothing():
    reason = " ".join(f"word{n}" for n in range(40))
    lines = table(("op", "reason"), [("relu", reason)], width=40).splitlines()
    assert max(map(len, lines)) <= 40 and " ".join(lines[1:]).split() == ["relu", *reason.split()]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.builds(Item, st.text(), st.just(1), st.integers(0, 40), st.text()), min_size=1), st.integers(30, 200)
)
def test_any_text_fits_and_stays_on_its_line(rows, width):
    lines = tabulate(rows, width=width).split("\n")
    assert len(lines) == len(rows) + 1
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)


def test_numbers_have_three_digits():
    assert [with_prefix(n) for n in (7, 999, 999.6, 12345, 4.09e9)] == ["7", "999", "1.00k", "12.3k", "4.09G"]
