"""What the preloading template uses of Gluon, in Triton's interpreter, which has no Gluon of its own.

Layouts mean nothing here. Barriers do: a wait fails unless every arrival and every byte has come, and a slot
of shared memory may not be filled again before it was read.
"""

import math
from types import SimpleNamespace

import triton
import triton.language as language


class Slot:
    def __init__(self, shape):
        self.numel, self.tile, self.unread = math.prod(shape), None, False
        self.arrivals, self.missing_bytes = None, 0


def plain(number):
    return number.value if isinstance(number, language.constexpr) else int(number)


def allocate(dtype, shape, layout):
    slots = [Slot(shape[1:]) for _ in range(shape[0])]
    return SimpleNamespace(index=lambda step: slots[plain(step)])


def init(ready, count):
    ready.arrivals = count


def expect(ready, count):
    ready.arrivals, ready.missing_bytes = ready.arrivals - 1, ready.missing_bytes + count


def wait(ready, phase):
    assert (ready.arrivals, ready.missing_bytes) == (0, 0), "a GPU would wait for ever"


def copy_tile(matrix, corner, ready, slot):
    assert not slot.unread
    slot.tile, slot.unread = matrix.load(corner), True
    ready.missing_bytes -= 2 * math.prod(map(plain, slot.tile.shape))


def fetch(matrix, top, start, ready, slot):
    expect(ready, 2 * slot.numel)
    copy_tile(matrix, [top, start], ready, slot)


def multiply(left, right, total, is_async):
    left.unread = right.unread = False
    return language.dot(left.tile, language.trans(right.tile), total)


class Language:
    allocate_shared_memory = staticmethod(allocate)
    static_range = range
    SliceLayout = NVMMADistributedLayout = staticmethod(lambda *_: None)
    convert_layout = staticmethod(lambda x, _: x)
    arange = staticmethod(lambda start, end, _: language.arange(start, end))
    zeros = staticmethod(lambda shape, dtype, _: language.zeros(shape, dtype))
    full = staticmethod(lambda shape, number, dtype, _: language.full(shape, number, dtype))

    def __getattr__(self, name):
        return getattr(language, name)


def emulated(source):
    """The kernel's own source, and the names that stand in for its prelude."""
    body = source[source.index("def kernel(") :].replace(".permute((1, 0))", "").replace(".layout)", ")")
    return f"@triton.jit\n{body}", {
        "triton": triton, "language": language, "tl": Language(), "LAYOUT": None,
        "mbarrier": SimpleNamespace(init=init, expect=expect, wait=wait, invalidate=id, MBarrierLayout=tuple),
        "copy_tile": copy_tile, "fetch": fetch, "barrier": tuple, "warpgroup_mma": multiply,
        "warpgroup_mma_wait": lambda _, sums: sums[0] if len(sums) == 1 else tuple(sums),
        "store": lambda *arguments: language.store(*arguments), "sigmoid": lambda x: 1 / (1 + language.exp(-x)),
        "PropagateNan": language.PropagateNan,
    }  # fmt: skip
