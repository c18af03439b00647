"""What the templates use of Gluon, in Triton's interpreter, which has no Gluon of its own.

Layouts mean nothing here. Barriers do: a wait lasts until every arrival and every byte has come, and a slot of
shared memory may not be filled again before it was read. Each group of warps is a thread.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import triton
import triton.language as language

from kilnrt.backends.fused.kernels.gluon import OWN_CODE

CHANGED = threading.Condition()


class Slot:
    def __init__(self, dtype, shape):
        self.numel, self.item = math.prod(shape), dtype.primitive_bitwidth // 8
        self.tile, self.unread = None, False

    def reshape(self, _):
        return self

    permute = load = reshape

    def read(self):
        self.unread, depth = False, plain(self.tile.shape[-1])
        return language.reshape(self.tile, (self.numel // depth, depth))


def plain(number):
    return number.value if isinstance(number, language.constexpr) else int(number)


def allocate(dtype, shape, layout):
    slots = [Slot(dtype, list(map(plain, shape[1:]))) for _ in range(shape[0])]
    return SimpleNamespace(index=lambda step: slots[plain(step)])


def init(barrier, count):
    barrier.count, barrier.missing, barrier.missing_bytes, barrier.phase = count, count, 0, 0


def arrive(barrier, pred=True, count=1, more_bytes=0):
    with CHANGED:
        barrier.missing -= count * bool(pred)
        barrier.missing_bytes += more_bytes
        assert barrier.missing >= 0
        if barrier.missing == barrier.missing_bytes == 0:
            barrier.missing, barrier.phase = barrier.count, 1 - barrier.phase
            CHANGED.notify_all()


def wait(barrier, phase):
    with CHANGED:
        assert CHANGED.wait_for(lambda: barrier.phase != plain(phase), 60), "a GPU would wait for ever"


def copy_tile(matrix, corner, barrier, slot):
    assert not slot.unread
    slot.tile, slot.unread = matrix.load(corner), True
    arrive(barrier, count=0, more_bytes=-slot.item * math.prod(map(plain, slot.tile.shape)))


def multiply(left, right, total, is_async):
    return language.dot(left.read(), language.trans(right.read()), total, out_dtype=total.dtype)


def specialize(parts, warps, registers):
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: part[0](*part[1]), parts))


class Language:
    allocate_shared_memory = staticmethod(allocate)
    warp_specialize = staticmethod(specialize)
    static_range = range
    SliceLayout = NVMMADistributedLayout = DotOperandLayout = staticmethod(lambda *_: None)
    convert_layout = staticmethod(lambda x, *_: x)
    arange = staticmethod(lambda start, end, _: language.arange(start, end))
    zeros = staticmethod(lambda shape, dtype, _: language.zeros(shape, dtype))
    full = staticmethod(lambda shape, number, dtype, _: language.full(shape, number, dtype))

    def __getattr__(self, name):
        return getattr(language, name)


def emulated(source):
    """The kernel's own source, and the names that stand in for its prelude."""
    own = source.partition(OWN_CODE)[2].replace("@gluon.jit\n", "").replace(".layout)", ")")
    barriers = SimpleNamespace(init=init, arrive=arrive, wait=wait, invalidate=id, MBarrierLayout=tuple)
    barriers.expect = lambda barrier, count: arrive(barrier, more_bytes=count)
    return own.replace("def kernel(", "@triton.jit\ndef kernel("), {
        "triton": triton, "language": language, "tl": Language(), "LAYOUT": None, "mbarrier": barriers,
        "copy_tile": copy_tile, "barrier": tuple, "warpgroup_mma": multiply,
        "warpgroup_mma_wait": lambda _, sums: sums[0] if len(sums) == 1 else tuple(sums),
        "store": lambda *arguments: language.store(*arguments), "sigmoid": lambda x: 1 / (1 + language.exp(-x)),
        "PropagateNan": language.PropagateNan,
    }  # fmt: skip
