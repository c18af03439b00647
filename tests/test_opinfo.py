"""The listed OpInfo operators build wholly in TensorRT, and on a GPU give PyTorch's values, types and shapes."""

import os
import re

import pytest
from support import python


def count(*arguments):
    done = python("-m", "opinfo", *arguments)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return int(re.search(r"^(\d+) operators built wholly", done.stdout, re.MULTILINE)[1])


def test_a_seeded_subset_builds():
    assert count("--jobs", 2) >= 250


@pytest.mark.gpu
def test_a_seeded_subset_matches():
    assert count("--device", "cuda", "--seconds", 900, "--jobs", min(10, os.cpu_count())) >= 250
