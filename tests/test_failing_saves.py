"""A save or a build that is killed, or that fills the disk, damages no file and spoils no later result."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import mlp

import kilnrt


def run(script, folder, *arguments):
    """Where the system allows it, the folder is a small file system that only the script can see."""
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', folder]
    can_mount = shutil.which("unshare") and subprocess.run([*mounted, "true"], capture_output=True).returncode == 0
    command = [sys.executable, Path(__file__).with_name(script), folder, *arguments]
    command = [*mounted, *command] if can_mount and "full" in arguments else [a for a in command if a != "full"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run("failing_saves.py", tmp_path_factory.mktemp("saves"), "killed", "limited", "full")


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return run("failing_builds.py", tmp_path_factory.mktemp("builds"), "cpu", "killed", "limited", "full", "together")


def test_a_killed_save_leaves_the_old_model_or_the_new_one(outcomes):
    models, in_the_middle = zip(*outcomes["killed"], strict=True)
    assert set(models) == {0, 1} and any(in_the_middle)


def test_a_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    old, fresh, other = (tmp_path / f".kilnrt-{name}.part" for name in ("0" * 12, "1" * 12, "notes"))
    for path in (old, fresh, other):
        path.touch()
    for path in (old, other):
        os.utime(path, (0, 0))
    kilnrt.compile(mlp(), [kilnrt.Input((1, 16))], device="cpu").save(saved := tmp_path / "model.kiln")
    assert set(tmp_path.iterdir()) == {fresh, other, saved}


def test_a_write_that_fails_at_any_byte(outcomes):
    assert {message.rpartition("model.kiln: ")[2] for message in outcomes["limited"]} == {"File too large."}


def test_a_full_disk(outcomes):
    if "full" not in outcomes:
        pytest.skip("needs a mount namespace")
    assert {message.rpartition("model.kiln: ")[2] for message in outcomes["full"]} == {"No space left on device."}


def test_a_killed_build_leaves_a_whole_entry_or_none(builds):
    """Each outcome says whether the entry was there, and whether a part of one was."""
    assert set(map(tuple, builds["killed"])) == {(False, False), (False, True), (True, False)}


@pytest.mark.gpu
def test_a_build_that_is_killed_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Otherwise an import could start CUDA before a fork.
    assert len(run("failing_builds.py", tmp_path, "cuda", "killed")["killed"]) == 2


@pytest.mark.parametrize(("cause", "text"), [("limited", "File too large"), ("full", "No space left|nearly full")])
def test_a_build_without_room_names_the_cause_or_goes_without_the_cache(builds, cause, text):
    if cause not in builds:
        pytest.skip("needs a mount namespace")
    assert all(outcome == "built" or re.search(text, outcome) for outcome in builds[cause]), builds[cause]
    assert {"error: Cannot w", "The program is "} <= {outcome[:15] for outcome in builds[cause]}


def test_processes_that_share_a_cache_each_get_their_own_answer(builds):
    assert set(builds["together"]) == {"hit", "miss"}
