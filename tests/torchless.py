"""Cases that run on the GPU in a process where torch cannot be imported. test_without_torch.py makes their files."""

import contextlib
import gc
import io
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import plain_engines
import pytest
from cuda.bindings import driver
from plain_engines import MATRIX

import kilnrt
from kilnrt import KilnError

CASES = {}
RANDOM = np.random.default_rng(0)
load = cache(kilnrt.load)


def case(function):
    CASES[function.__name__] = function
    return function


def close(found, wanted, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(found, np.float32), wanted, rtol=tolerance, atol=tolerance)


def tagged(rows, convert=np.asarray):
    """The arguments of the `Tagger` for a batch, and the scores that it must give."""
    weights = saved_weights()
    ids, extra = RANDOM.integers(0, len(weights["table"]), (rows, 5)), RANDOM.normal(size=(rows, 64)).astype("f")
    wanted = np.maximum(weights["table"][ids].sum(1) + extra, 0) @ weights["weight"].T + weights["bias"]
    return {"ids": convert(ids), "extra": convert(extra)}, wanted


@cache
def saved_weights():
    return dict(np.load("tagger.npz"))


def small(rows):
    return RANDOM.integers(-3, 4, (rows, 8)).astype(np.float16)


def command(*arguments):
    from kilnrt.cli import main

    sys.argv, printed = ["kilnrt", *arguments, "--json"], io.TextIOWrapper(io.BytesIO(), write_through=True)
    with contextlib.redirect_stdout(printed), pytest.raises(SystemExit) as stop:
        main()
    assert not stop.value.code
    return json.loads(printed.buffer.getvalue())


@case
def numpy_in_gives_numpy_out():
    fast = load("tagger.kiln")
    kept = []
    for rows in (1, 7, 7, 7, 16, 4):
        batch, wanted = tagged(rows)
        result = fast(batch, scale=2)
        assert type(result.scores) is np.ndarray and result.rows == rows
        assert result.best.tolist() == result.scores.argmax(1).tolist()
        close(result.bias, saved_weights()["bias"])
        kept.append((result.scores, 2 * wanted))
    for found, wanted in kept:
        close(found, wanted, 1e-3)
    assert {"batch": 7} in fast.captured_sizes


@case
def wrong_calls_are_named():
    fast, (batch, _) = load("tagger.kiln"), tagged(17)
    with pytest.raises(KilnError, match=r"ids' has shape \[17, 5\]"):
        fast(batch, scale=2)
    with pytest.raises(KilnError, match="must be a tensor or an array, not list"):
        fast(batch | {"ids": [1]}, scale=2)
    with pytest.raises(KilnError, match=r"kilnrt\[torch\]"):
        fast.save("again.kiln")


@case
def cupy_in_gives_cupy_out_on_its_stream():
    cupy, fast = pytest.importorskip("cupy"), load("tagger.kiln")

    def work(rows):
        batch, wanted = cases[rows]
        with cupy.cuda.Stream(non_blocking=True):
            for _ in range(30):
                given = {"ids": cupy.asarray(batch["ids"]), "extra": cupy.asarray(batch["extra"].T.copy()).T}
                scores = fast(given, scale=2).scores
                given["extra"].fill(0)
                assert type(scores) is cupy.ndarray
                close(scores.get(), 2 * wanted, 1e-3)

    cases = {rows: tagged(rows) for rows in (2, 3, 5, 8)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, cases))


@case
def any_dlpack_array_is_taken():
    cupy, fast = pytest.importorskip("cupy"), load("tagger.kiln")

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    for convert in (Foreign, lambda a: Foreign(cupy.asarray(a)), lambda a: Foreign(cupy.asarray(a, order="F"))):
        batch, wanted = tagged(6, convert)
        scores = fast(batch, scale=2).scores
        assert isinstance(scores, kilnrt.DeviceArray)
        close(scores, 2 * wanted, 1e-3)
    shared = cupy.from_dlpack(scores)
    del scores
    for _ in range(3):
        fast(tagged(6, lambda a: Foreign(cupy.asarray(a)))[0], scale=2)
    close(shared.get(), 2 * wanted, 1e-3)


@case
def bfloat16():
    fast, x = load("bf16.kiln"), np.load("bf16.npz")
    for _ in range(3):
        close(fast(x["x"].astype(ml_dtypes.bfloat16)), x["y"], 3e-2)


@case
def writes_reach_the_caller_and_the_state():
    fast, total = load("counter.kiln"), np.zeros((4, 2), np.float32)
    for count in (1, 2, 3):
        close(fast(np.ones(4, np.float32), total[:, 0]), np.full(4, count))
    assert total.tolist() == [[3, 0]] * 4 and np.asarray(fast.state["calls"]) == 3
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        total, out = cupy.asarray(total[:, 0]), cupy.asarray(np.zeros(4, np.float32))
        assert fast(cupy.asarray(np.ones(4, np.float32)), total, out=out) is out
        assert total.get().tolist() == out.get().tolist() == [4] * 4


@case
def a_file_built_with_no_gpu_is_verified():
    fast, x = load("ahead.kiln"), np.load("ahead.npz")
    assert len(fast.report.checks) >= 3 and "gpu:0" in fast.report.device
    close(fast(x["x"]), x["y"], 1e-2)
    with pytest.raises(KilnError, match=r"does not give the model's answers here: .* batch=16, .* is off by"):
        kilnrt.load("ahead_wrong.kiln")


@case
def another_gpu_or_version_is_a_clear_error():
    for file, cause in (("other_gpu.kiln", "NVIDIA T4"), ("other_version.kiln", "tensorrt_rtx 1.0")):
        with pytest.raises(KilnError, match=rf"must be rebuilt, because .*{cause}.* 'kilnrt\[torch\]'"):
            kilnrt.load(file)


@case
def memory_stays_flat():
    def used():
        gc.collect()
        driver.cuCtxSynchronize()
        pool = device_memory._pool(0)
        return int(driver.cuMemPoolGetAttribute(pool, driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)[1])

    from kilnrt.runtime import device_memory

    fast = load("tagger.kiln")
    inputs = fast.synthetic_inputs((9,))
    before, kept = used(), fast.call_flat(inputs)
    assert used() > before
    del kept
    for _ in range(200):
        fast.call_flat(inputs)
    assert used() == before


@case
def an_engine_with_two_profiles():
    fast = load("profiles.engine")
    for rows in (1, 16, 3, 16, 3, 9, 16, 3):
        product, total = fast(x := small(rows), y := small(rows))
        assert (product == x @ MATRIX).all() and (total == x + y).all()
    out = np.empty((3, 8), np.float16), None
    assert fast(**{"y/in": y, "x:0": x}, out=out)[0] is out[0] and (out[0] == x @ MATRIX).all()
    for _ in range(2):
        with pytest.raises(KilnError, match=r"No profile of the engine takes x:0.0=6"):
            fast(small(6), small(6))
        with pytest.raises(KilnError, match="do not fit each other"):
            fast(small(2), small(3))
    fast.warmup()
    assert len(fast.captured_sizes) >= 4 and (fast(x, y)[1] == x + y).all()


@case
def an_engine_that_takes_a_shape():
    fast, x = load("window.trt"), RANDOM.normal(size=(8, 8)).astype("f")
    for rows, columns in ((2, 3), (8, 1), (2, 3), (2, 3)):
        assert np.array_equal(fast(x, np.array([rows, columns], np.int32)), x[:rows, :columns])
    with pytest.raises(KilnError, match=r"holds \[9, 1\]"):
        fast(x, np.array([9, 1], np.int32))


@case
def a_damaged_engine_is_refused():
    Path("cut.engine").write_bytes(Path("profiles.engine").read_bytes()[:5000])
    with pytest.raises(KilnError, match="could not load"):
        kilnrt.load("cut.engine")


@case
def an_engine_without_its_weights_is_refused():
    for flags in (["STRIP_PLAN"], ["STRIP_PLAN", "REFIT"]):
        try:
            Path("stripped.engine").write_bytes(plain_engines.product(flags))
        except KilnError:
            pytest.skip("TensorRT for RTX 1.5 and 1.6 cannot build it on Hopper")
        with pytest.raises(KilnError, match="without its weights"):
            kilnrt.load("stripped.engine")
    Path("refittable.engine").write_bytes(plain_engines.product(["REFIT"]))
    assert (kilnrt.load("refittable.engine")(np.eye(64, dtype=np.float16)) == np.tile(MATRIX, (8, 8))).all()


@case
def commands_take_an_engine():
    np.save("x.npy", x := small(8))
    command("run", "--loadEngine=yolo.bin", "-i", "x.npy", "-o", "y.npy")
    assert (np.load("y.npy") == x * MATRIX).all()
    timed = command("bench", "profiles.engine", "--shapes", "x:0:9x8,y/in:9x8", "--seconds", "0.05")
    assert timed["shapes"] == {"x:0": [9, 8], "y/in": [9, 8]} and timed["latency_ms"]["median"] > 0
    described = command("inspect", "--loadEngine", "profiles.engine")
    assert described["profiles"] == 2 and described["tensors"][0]["ranges"][1] == [[8, 8], [12, 8], [16, 8]]
    rows = command("profile", "profiles.engine")["rows"]
    assert any(row["module"].startswith("product layer") and row["time_us"] > 0 for row in rows)


@case
def commands_take_a_program():
    assert [result["shape"] for result in command("run", "tagger.kiln")["results"]] == [[4, 10], [4], [], [10]]
    rows = command("profile", "tagger.kiln")["rows"]
    assert any(row["module"] == "head" and row["time_us"] > 0 and row["flops"] for row in rows)


if __name__ == "__main__":
    sys.modules["torch"] = None
    outcomes = {}
    for name in sys.argv[1:] or list(CASES):
        try:
            outcomes[name] = CASES[name]() or "passed"
        except pytest.skip.Exception:
            outcomes[name] = "skipped"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        print(name, outcomes[name], flush=True)
        Path("outcomes.json").write_text(json.dumps(outcomes))
