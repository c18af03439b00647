"""A profile's plain data as files for other programs."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from kilnrt.core.errors import FileError
from kilnrt.core.spellings import user_path
from kilnrt.reports.text import printable

_TRACKS = ("host", "GPU")


def plain_json(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=1)


def spreadsheet(data: dict[str, Any]) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str | list):
            return value
        text = printable("; ".join(value) if isinstance(value, list) else value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # Or it would be a formula.

    out = io.StringIO()
    rows = [list(data["rows"][0]), *(list(map(cell, row.values())) for row in data["rows"])]
    csv.writer(out, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return out.getvalue()


def perfetto(data: dict[str, Any]) -> str:
    """In the Trace Event Format, which Chrome's viewer reads too."""
    events = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": track}}
        for number, track in enumerate(_TRACKS, 1)
    ]
    events.append({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": data["subject"]}})
    for span in data["timeline"]:
        place = {"pid": 1, "tid": 1 + _TRACKS.index(span["track"]), "ts": span["start_us"], "dur": span["duration_us"]}
        events.append({"ph": "X", "name": span["name"], **place, "args": {"module": span["module"]}})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def page(data: dict[str, Any]) -> str:
    """The data holds no "<", so no name can end its script element. The page sets names only as text."""
    embedded = json.dumps(data | {"timeline": []}, separators=(",", ":")).replace("<", "\\u003c")
    return files("kilnrt.reports").joinpath("profile.html").read_text("utf-8").replace("{{profile}}", embedded)


_WRITERS = {".trace.json": perfetto, ".json": plain_json, ".csv": spreadsheet, ".html": page, ".htm": page}


def writer_for(path: str | os.PathLike[str]) -> Callable[[dict[str, Any]], str]:
    for ending, writer in _WRITERS.items():
        if user_path(path).name.lower().endswith(ending):
            return writer
    raise FileError(f"Cannot write {path}: end the name in .html, .csv, .json, or .trace.json for Perfetto.")
