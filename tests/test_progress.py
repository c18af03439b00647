"""Events, bars and Ctrl-C."""

import io
import os
import pty
import signal
import subprocess
import sys
import termios
import time

import pytest
import torch
from support import mlp, python

import kilnrt
from kilnrt.core.events import PhaseAdvanced, PhaseFinished, PhaseStarted
from kilnrt.reports.bars import Bars

BUILD = "import kilnrt, torch; kilnrt.build_engine(torch.nn.Linear(4, 4), (torch.ones(1, 4),), device='cpu')"
SLOW_BUILD = """
import sys, torch, kilnrt.cli
from kilnrt.reports import listeners
from kilnrt.reports.bars import Bars

def model():
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 128 + 8 * n) for n in range(24))).eval()

listeners.has_audience = lambda: True
Bars.__call__ = lambda _, event: print(event.name, file=sys.stderr, flush=True)
sys.argv[1:] = ["build", "__main__:model", "--shapes", "8x2x64", "--device", "cpu", "--save-engine", sys.argv[1]]
kilnrt.cli.main()
"""


def test_tensorrts_phases_nest_under_kilnrts_and_a_failing_listener_changes_nothing():
    events = []
    kilnrt.build_engine(mlp(), (torch.ones(1, 16),), device="cpu", on_event=[lambda _: 1 / 0, events.append])
    parents = {event.name: event.parent for event in events if isinstance(event, PhaseStarted)}
    assert parents["capture"] is None and parents["Building engine"] == "build engine"
    assert "Building engine" in parents.values() and any(isinstance(event, PhaseAdvanced) for event in events)
    started, finished = (
        sorted(e.name for e in events if isinstance(e, kind)) for kind in (PhaseStarted, PhaseFinished)
    )
    assert started == finished


def test_bars_indent_by_parent_and_finish_in_any_order():
    bars = Bars(stream := io.StringIO())
    for event in [
        PhaseStarted("outer", None, 2),
        PhaseStarted("middle", "outer", None),
        PhaseStarted("in\x1b[2Jner", "middle", 4),
        PhaseFinished("outer", 0),
        PhaseAdvanced("outer", 1),
        PhaseStarted("late", "outer", 1),
        PhaseFinished("never", 0),
        PhaseFinished("in\x1b[2Jner", 0),
        PhaseFinished("middle", 0),
        PhaseFinished("late", 0),
    ]:
        bars(event)
    text = stream.getvalue()
    assert all(f"\r{line}" in text for line in ("outer ", "  middle ", "    in\\x1b[2Jner ", "late "))
    assert "\x1b[2J" not in text


def test_bars_show_on_a_terminal_and_stay_out_of_a_pipe():
    assert python("-c", BUILD).stderr == ""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 100))
    process = subprocess.Popen([sys.executable, "-c", BUILD], stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # A closed terminal ends in an error.
        while True:
            shown += terminal.read(4096)
    assert process.wait() == 0 and b"\rbuild engine" in shown and b"\r  Building engine" in shown


def test_bars_are_widgets_in_a_notebook():
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()
    messages = []
    try:
        reply = client.execute_interactive(BUILD, output_hook=messages.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = [message["content"]["data"] for message in messages if message["msg_type"] == "display_data"]
    assert reply["content"]["status"] == "ok" and not any(message["msg_type"] == "stream" for message in messages)
    assert all("application/vnd.jupyter.widget-view+json" in data for data in shown)
    assert any("Building engine" in data["text/plain"] for data in shown)


def test_ctrl_c_cancels_a_build_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-c", SLOW_BUILD, tmp_path / "model.engine"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "Building engine\n" in process.stderr
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130 and rest.endswith("Cancelled.\n") and "verify" not in rest
    assert list(tmp_path.iterdir()) == []
