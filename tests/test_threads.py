"""Many threads and streams, the pool of contexts, and the memory that they take."""

import gc
import logging
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from meter import resident_mib
from support import Function, assert_close, backends_of, compile_on, mlp, shift, trained_like
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.backends.fused.tile_cache import TileCache
from kilnrt.runtime.engine import EngineStep

PATIENCE = 60
_inside = threading.local()


@torch.library.custom_op("kilnrt_tests::visit", mutates_args=())
def visit(x: torch.Tensor) -> torch.Tensor:
    """Runs what the calling thread asks for, in the middle of a program."""
    getattr(_inside, "action", lambda: None)()
    return x.clone()


visit.register_fake(torch.empty_like)


def in_threads(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(torch.no_grad()(work), range(count)))


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext()


@pytest.fixture
def visited():
    return compile_on("cpu", Function(lambda x: visit(x) + 1), (torch.ones(2),))


def test_calls_overlap_up_to_the_limit(visited):
    visited.max_contexts, meeting, lock = 3, threading.Barrier(3, timeout=PATIENCE), threading.Lock()
    for _ in range(3):
        visited(torch.ones(2))
    assert len(visited.executor.contexts) == 1
    inside, counts = [], []

    def stay():
        with lock:
            inside.append(None)
            counts.append(len(inside))
            is_early = len(counts) <= 3
        if is_early:
            meeting.wait()  # It opens only if three calls are inside at once.
        inside.pop()

    def work(number):
        _inside.action = stay
        return [visited(torch.full([2], float(number)))[0].item() for _ in range(20)]

    assert in_threads(8, work) == [[number + 1] * 20 for number in range(8)]
    assert max(counts) == len(visited.executor.contexts) == 3
    with pytest.raises(KilnError, match="whole number from 1 up"):
        visited.max_contexts = 0


def test_a_pause_waits_for_calls_and_holds_back_others(visited):
    entered, release, order = threading.Event(), threading.Event(), []

    def call(action):
        _inside.action = action
        visited(torch.ones(2))

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, lambda: (entered.set(), release.wait(PATIENCE), order.append("earlier call")))
        assert entered.wait(PATIENCE)
        threading.Timer(0.2, release.set).start()
        with visited.paused():
            second = pool.submit(call, lambda: order.append("later call"))
            with pytest.raises(TimeoutError):
                second.result(0.2)
            assert visited(torch.ones(2)).tolist() == [2, 2]
            order.append("pause")
        first.result(), second.result()
    assert order == ["earlier call", "pause", "later call"]


def test_a_call_that_fails_gives_its_context_back(visited):
    def work(_):
        _inside.action = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            visited(torch.ones(2))

    in_threads(1, work)
    assert visited(torch.ones(2)).tolist() == [2, 2] and len(visited.executor.contexts) == 1


@pytest.mark.parametrize("home", ["cpu", "device"])
def test_no_write_to_the_state_is_lost(device, home):
    """Each call returns the count that it made, so overlapping calls would repeat one."""
    place = device if home == "device" else "cpu"
    model = Function(lambda count, x: count.add_(x)[0] * 1, count=torch.zeros(100_000, dtype=torch.int64)).to(place)
    one = torch.ones(1, dtype=torch.int64, device=place)
    fast = compile_on(device, model, (one,), backends=["eager"])

    def work(_):
        with own_stream(device):
            return torch.stack([fast(one) for _ in range(40)]).tolist()

    assert sorted(count for counts in in_threads(8, work) for count in counts) == list(range(1, 321))
    assert model.count.unique().tolist() == [320]


@pytest.mark.gpu
def test_streams_overlap_and_one_stream_needs_one_context():
    model = mlp().cuda()
    fast = compile_on("cuda", model, (x := torch.randn(4, 16).cuda(),))
    wanted = model(x)
    assert_close(in_threads(4, lambda _: [fast(x) for _ in range(50)][-1]), [wanted] * 4)
    assert len(fast.executor.contexts) == 1
    fast.max_contexts = 2
    fast.warmup()
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (slow, quick):  # The first allocation for a stream may wait for the device.
        with torch.cuda.stream(stream):
            fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(2_000_000_000)
        late = fast(x)
    with torch.cuda.stream(quick):
        early = fast(x)
    quick.synchronize()
    assert not slow.query()
    with fast.paused():
        assert slow.query()
    assert_close([early, late], [wanted] * 2)


class Deep(nn.Module):
    """Its narrow products have long sums, which the fused back end can split among blocks."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(2048, 64), nn.Linear(64, 2048), nn.Linear(2048, 64)

    def forward(self, x, offset):
        hidden = self.first(x) + offset
        return self.head(self.second(hidden.relu()) + x), hidden


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "tensorrt"])
def test_100000_calls_from_eight_threads(backend, monkeypatch):
    """Six threads have streams of their own, and two share the default one. The first also passes NumPy arrays.

    Six of the seven sizes have graphs. The last is launched directly, with scratch memory that torch keeps for each
    stream. It is not used on the shared stream, where two threads would first need it at once at any time.
    """
    rounds, per_round, splits = 100, 125, []

    def most_split(_, family):
        splits.append((tile := max(family.tiles, key=lambda tile: tile.splits)).splits)
        return tile

    monkeypatch.setattr(TileCache, "recall", most_split)
    model, rows = trained_like(Deep()).cuda(), Dim("rows", min=1, opt=4, max=7)
    fast = compile_on("cuda", model, [Input((rows, 2048)), Input((rows, 64))], backends=[backend], precision="fp16")
    assert backends_of(fast.report) == [backend] and (backend != "fused" or max(splits) > 1)
    fast.warmup(*({"rows": count} for count in range(1, 7)))
    memory = []
    meeting = threading.Barrier(8, lambda: memory.append((torch.cuda.memory_reserved(), resident_mib())), PATIENCE)

    def work(number):
        chooser, has_stream = random.Random(number), number < 6
        counts = [7 if has_stream and call < 5 else chooser.randint(1, 6) for call in range(per_round)]
        with own_stream("cuda") if has_stream else nullcontext():
            calls = [(torch.randn(n, 2048, device="cuda"), torch.randn(n, 64, device="cuda")) for n in counts]
            calls, errors = [(*call, torch.stack(model(*call))) for call in calls], []
            on_host = {id(x): (x.cpu().numpy(), offset.cpu().numpy()) for x, offset, _ in calls if number == 0}
            for turn in range(rounds):
                chooser.shuffle(calls)
                if on_host and turn % 5 == 0:
                    results = zip(*[fast(*on_host[id(x)]) for x, _, _ in calls], strict=True)
                    found = [torch.from_numpy(np.concatenate(parts)).cuda() for parts in results]
                else:
                    found = list(map(torch.cat, zip(*[fast(x, offset) for x, offset, _ in calls], strict=True)))
                errors.append((torch.stack(found) - torch.cat([call[2] for call in calls], 1)).abs().max().item())
                if turn % 20 == 19:
                    meeting.wait()
            return errors

    errors = np.array(in_threads(8, work))
    assert errors.size * per_round == 100_000 and errors.max() < 0.05  # Another input's answer is off by about 5.
    (gpu_before, host_before), (gpu_after, host_after) = memory[0], memory[-1]
    print(f"{backend}: worst error {errors.max():.4f}, reserved bytes and resident MiB {memory}")
    assert gpu_after - gpu_before <= 4 << 20  # Threads that share a stream meet their joint peak by chance.
    assert host_after - host_before < 2  # 27 bytes a call would be more.
    assert [len(context.graphs) for context in fast.executor.contexts] == [6] * 4


@pytest.mark.gpu
def test_24_engines_take_one_copy_of_the_weights_and_one_scratch_area():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)) for _ in range(24))

    def function(blocks, x):
        for block in blocks:
            x = shift(x + block(x), 1)
        return x

    model, x = Function(function, blocks=blocks).cuda().half(), torch.randn(8192, 256).cuda().half()
    weights, scratch, wanted = sum(p.nbytes for p in model.parameters()) >> 20, len(x) * 4096 * 2 >> 20, model(x)
    said, log = [], logging.getLogger("kilnrt.tensorrt")

    def taken_mib():
        """By torch, and by TensorRT as it last told its logger. The device's own count includes other processes."""
        gc.collect()
        torch.cuda.empty_cache()
        totals = re.findall(r"TensorRT-managed allocation.*now: CPU \d+, GPU (\d+)", "\n".join(said))
        return torch.cuda.memory_reserved() >> 20, int(totals[-1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "debug", lambda _, message: said.append(message))
        other = compile_on("cuda", mlp().cuda(), (torch.ones(1, 16).cuda(),))
        before = taken_mib()
        fast = compile_on("cuda", model, (x,))
        assert backends_of(fast.report).count("tensorrt") == 24 and other.report.plan == "tensorrt"
        for contexts in (1, 2):
            fast.max_contexts = contexts
            fast.warmup()
            assert_close(fast(x), wanted, 0.05)
            by_torch, by_tensorrt = np.subtract(taken_mib(), before)
            print(
                f"{contexts} contexts: {by_torch} and {by_tensorrt} MiB, for {weights} of weights, {scratch} of scratch"
            )
            assert by_tensorrt < 1.25 * weights and by_torch < 2 * scratch * contexts


@pytest.mark.gpu
def test_an_engine_that_is_slower_than_eager_is_not_chosen(monkeypatch):
    run = EngineStep.run
    monkeypatch.setattr(EngineStep, "run", lambda *given: torch.cuda._sleep(4_000_000) or run(*given))
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)).cuda().eval()
    report = kilnrt.compile(model, (torch.randn(2, 8, 32, 32).cuda(),), backends=["tensorrt", "eager"]).report
    latencies = {plan.name: plan.latency_ms for plan in report.plans}
    assert report.plan == "eager" and latencies["eager"] < latencies["tensorrt"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["fused", "tensorrt", "eager"])
def test_a_model_on_another_gpu_than_the_current_one(backend, tmp_path):
    torch.cuda.set_device(0)
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    model, x = mlp(64).to("cuda:1", torch.half), torch.randn(4, 64).to("cuda:1", torch.half)
    fast = kilnrt.compile(model, (x,), backends=[backend])
    fast.save(tmp_path / "model.kiln")
    for program in (fast, kilnrt.load(tmp_path / "model.kiln", device="cuda:1")):

        def call(_, program=program):
            for _ in range(3):
                assert_close(program(x), model(x), 1e-2)  # This compares the devices too.
                assert_close(program(x.cpu().numpy()), model(x).cpu().numpy(), 1e-2)
            return torch.cuda.current_device()

        program.warmup()
        assert [call(0), *in_threads(2, call)] == [0, 0, 0]
    assert torch.cuda.max_memory_allocated(0) == before
