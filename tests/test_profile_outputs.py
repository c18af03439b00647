"""A profile as text, as files, in a browser and from the command line."""

import csv
import json
import shutil
from collections import OrderedDict

import pytest
import torch
from rich.cells import cell_len
from support import mlp
from test_cli import as_json
from test_cli import kilnrt as command  # noqa: F401
from torch import nn

import kilnrt
from kilnrt.reports.profile_rows import Row, with_short_origins

NAMES = [
    "</script><img src=x onerror=alert(1)><!--",
    "\x1b[31mred\x1b]0;title\x07\nline",
    '=HYPERLINK("x")',
    "[bold]{{profile}}\\ 层",
]


@pytest.fixture(scope="module")
def profiles():
    layers = OrderedDict((name, nn.Linear(128, 128)) for name in NAMES)
    model, x = nn.Sequential(layers | {"blocks": nn.Sequential(mlp(128), mlp(128))}).eval(), torch.randn(64, 128)
    return kilnrt.profile(model, (x,)), kilnrt.compile(model, (x,), device="cpu").profile(x)


@pytest.mark.parametrize("width", [80, 200])
def test_tables_fit_and_hold_no_escapes(profiles, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    before, after = profiles
    texts = [before, after, before.compare(after), *(after.table(v) for v in ("tree", "summary", "layers", "ops"))]
    for text in map(str, texts):
        assert all(line.isprintable() and cell_len(line) <= width for line in text.split("\n"))
        assert "=HYPERLINK" in text
    assert r"\x1b[31mred" in after.table(columns=["name"], widths={"name": 60})


@pytest.mark.parametrize("side", [0, 1])
def test_files_keep_names_as_text(profiles, side, tmp_path):
    profile = profiles[side]
    for name in ("p.json", "p.CSV", "p.trace.json"):
        profile.save(tmp_path / name)
        assert (tmp_path / name).read_text().replace("\n", "").isprintable()
    saved = json.loads((tmp_path / "p.json").read_text())
    assert saved["rows"] == profile.to_dict()["rows"] and set(NAMES) <= {row["module"] for row in saved["rows"]}

    with (tmp_path / "p.CSV").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert [float(line["time_us"]) for line in lines] == [row.time_us for row in profile.rows]
    assert f"'{NAMES[2]}" in [line["name"] for line in lines]
    assert not any(cell.startswith("=") for line in lines for cell in line.values())

    slices = [e for e in json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert set(NAMES) <= {event["args"]["module"] for event in slices}
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in slices]
    assert not any(a < c < b - 0.01 and b + 0.01 < d for a, b in spans for c, d in spans), "Perfetto needs them nested"


def test_an_unknown_ending_is_refused(profiles, tmp_path):
    with pytest.raises(kilnrt.KilnError, match=r"end the name in \.html"):
        profiles[0].save(tmp_path / "p.txt")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser_with_no_network(profiles, tmp_path):
    before, after = profiles
    after.save(path := tmp_path / "profile.html", before)
    requests, faults = [], []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.goto(path.as_uri())

        def names(table):
            return page.locator(f"#{table} tbody td:first-child").all_text_contents()

        page.click("#unfold")
        assert names("tree") == [row.name for row in after.view("summary")]
        page.uncheck("#merge")
        page.click("#unfold")
        assert names("tree") == [row.name for row in after.rows] and set(NAMES[1:]) <= set(names("comparison"))
        page.locator("#tree tbody tr").first.click()
        assert names("tree") == ["(model)", "(host and copies)"]
        page.fill("#find", "hyperlink")
        assert names("tree")[:2] == ["(model)", NAMES[2]] and "blocks" not in names("tree")

        box, whole = page.locator('#flame div[title^="blocks:"]'), page.locator("#flame").bounding_box()["width"]
        share = next(row.share for row in after.rows if row.module == "blocks")
        assert box.bounding_box()["width"] == pytest.approx(share * whole, abs=1)
        box.click()
        assert box.bounding_box()["width"] == pytest.approx(whole, abs=1)

        assert page.locator("#roofline circle").count() == 8 and page.locator("#roofline polyline").count() == 1
        page.locator("#roofline circle", has_text="onerror").dispatch_event("click")
        assert NAMES[0] in page.text_content("#details") and page.locator("img").count() == 0
    assert requests == [path.as_uri()] and not faults


def test_the_command(command, tmp_path):  # noqa: F811
    model = "support:mlp", "--shapes", "4x16", "--device", "cpu"
    assert command("build", *model, "-o", "m.kiln")[0] == 0
    data = as_json(command, "profile", "m.kiln", "--device", "cpu", "-o", "p.html", "-o", "p.csv")
    assert data["rows"][0]["flops"] == 4 * 2 * 2 * 16 * 32
    assert (tmp_path / "p.html").is_file() and (tmp_path / "p.csv").is_file()
    _, out, _ = command("profile", *model, "--uncompiled", "--view", "ops", "--top", "1", "--columns", "name:9,stack")
    assert "not compiled" in out and "name       stack" in out and out.count("forward") == 1
    assert "before µs" in command("profile", *model, "--compare")[1]
    for flags, message in {
        "--sort x": "no column 'x'",
        "-o p.txt": ".html",
        "--uncompiled": "compiled already",
    }.items():
        status, out, err = command("profile", "m.kiln", *flags.split())
        assert (status, out) == (1, "") and message in err


def test_origins_are_shortened_to_what_the_rows_module_does_not_tell():
    origins = "layer.{0..3}.up.dense", "layer.{0..3}.up.act", "layer.{0..3}.attention.norm", "p2o.Add.7", "0"
    short = with_short_origins(Row("linear", "op", module=origins[0], origins=origins))
    assert short.origins == ("dense", "act", "attention.norm", "p2o.Add.7", "0")
