import os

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


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path_factory.getbasetemp() / "cache")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test with this fixture runs in PyTorch on the CPU, and through TensorRT on the GPU."""
    return request.param
