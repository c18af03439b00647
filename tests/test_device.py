import pytest
import torch
from support import compile_on, mlp

import kilnrt
from kilnrt import Device, KilnError
from kilnrt.backends.tensorrt.builder import configure
from kilnrt.runtime.tensorrt_library import find_library


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ("gpu:1", ("gpu", 1, None)), ("CUDA:1", ("gpu", 1, None)), (" Gpu : 2 ", ("gpu", 2, None)),
        ("DLA:1", ("dla", 0, 1)), ("dla", ("dla", 0, 0)), ("CPU", ("cpu", None, None)),
        (torch.device("cuda", 3), ("gpu", 3, None)), (torch.device("cpu"), ("cpu", None, None)),
    ],
)  # fmt: skip
def test_spellings(spec, fields):
    device = Device(spec)
    assert (device.type, device.gpu_id, device.dla_core) == fields
    assert eval(repr(device)) == device == Device(device)


def test_keywords_and_torch_devices():
    assert Device(gpu_id=1) == Device.from_torch(torch.device("cuda:1"))
    dla = Device(dla_core=1, allow_gpu_fallback=True)
    assert repr(dla) == "Device('dla:1', allow_gpu_fallback=True)"
    assert (dla.to_torch(), Device("cpu").to_torch()) == (torch.device("cuda:0"), torch.device("cpu"))
    assert Device.current() == Device("gpu:0" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spec": "tpu:0"}, "not a device"), ({"spec": "gpu:-1"}, "not a device"), ({}, "either a name"),
        ({"spec": "gpu:0", "gpu_id": 1}, "either a name"), ({"gpu_id": -1}, "whole number"),
        ({"gpu_id": 1, "dla_core": 0}, "GPU 0 hosts"),
    ],
)  # fmt: skip
def test_mistakes(arguments, message):
    with pytest.raises(KilnError, match=message):
        Device(**arguments)


@pytest.mark.parametrize(
    ("name", "message"), [("gpu:99", "gpu:99 is not there"), ("dla:7", "dla:7 is not there.*DLA core")]
)
def test_hardware_that_is_not_there(name, message):
    with pytest.raises(KilnError, match=message):
        compile_on(name, mlp(), (torch.ones(1, 16),))


def test_settings_reach_a_real_builder():
    library = find_library()
    trt = library.trt
    config = trt.Builder(library.logger).create_builder_config()
    options = kilnrt.TensorRTOptions(workspace=1 << 24, optimization_level=1)
    configure(config, library, options, Device("dla:0", allow_gpu_fallback=True), tf32=False)
    assert (config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE), config.builder_optimization_level) == (
        1 << 24,
        1,
    )
    assert config.default_device_type == trt.DeviceType.DLA  # The builder keeps no core number where it has no cores.
    assert config.get_flag(trt.BuilderFlag.GPU_FALLBACK) and not config.get_flag(trt.BuilderFlag.TF32)


@pytest.mark.gpu
def test_the_record_describes_the_gpu():
    record = Device("cuda").record()
    assert (record.type, record.id) == ("gpu", torch.cuda.current_device())
    assert (record.name, record.compute_capability) == (
        torch.cuda.get_device_name(),
        torch.cuda.get_device_capability(),
    )
