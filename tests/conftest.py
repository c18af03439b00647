import os
import tempfile
from pathlib import Path

import pytest
import torch

# Triton reads this once, when it is imported. With a GPU, the compiled kernels are tested instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True, scope="session")
def no_cache_at_home(tmp_path_factory):
    """For fixtures that outlive a test. Only Triton's compiler shares its work between tests, which saves minutes."""
    os.environ.pop("KILNRT_CACHE_SIZE", None)
    os.environ["KILNRT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("KILNRT_CACHE_DIR", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test with this fixture runs in PyTorch on the CPU, and through TensorRT on the GPU."""
    return request.param
