"""A save that is killed, or that fills the disk, never damages the file that was there."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("failing_saves.py")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Where the system allows it, the folder is a small file system that only the script can see."""
    folder = tmp_path_factory.mktemp("saves")
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', folder]
    can_mount = shutil.which("unshare") and subprocess.run([*mounted, "true"], capture_output=True).returncode == 0
    command = [sys.executable, SCRIPT, folder, "killed", "limited"]
    done = subprocess.run([*mounted, *command, "full"] if can_mount else command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_killed_save_leaves_the_old_model_or_the_new_one(outcomes):
    models, in_the_middle = zip(*outcomes["killed"], strict=True)
    assert set(models) == {0, 1} and any(in_the_middle)


def test_a_write_that_fails_at_any_byte(outcomes):
    assert {message.rpartition("model.kiln: ")[2] for message in outcomes["limited"]} == {"File too large."}


def test_a_full_disk(outcomes):
    if "full" not in outcomes:
        pytest.skip("needs a mount namespace")
    assert {message.rpartition("model.kiln: ")[2] for message in outcomes["full"]} == {"No space left on device."}
