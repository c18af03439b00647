"""Small Paddle programs that together hold every op of the table. Each is a function and its inputs."""

# ruff: noqa: E501
from dataclasses import dataclass
from functools import partial

import numpy as np
from paddle_support import paddle

F, C, V = paddle.nn.functional, paddle._C_ops, paddle.vision.ops
_random = np.random.default_rng(0)


@dataclass
class Case:
    """`batched` says that the first input's first size may vary. `spelled` stands in where Paddle needs a GPU."""

    function: object
    inputs: tuple
    batched: bool = True
    spelled: object = None


def case(function, *inputs, **settings):
    return Case(function, inputs, **settings)


def fixed(function, *inputs, **settings):
    return Case(function, inputs, batched=False, **settings)


def normal(*shape, scale=1.0):
    return (_random.normal(size=shape) * scale).astype("float32")


def uniform(*shape, low=0.1, high=0.9):
    return _random.uniform(low, high, shape).astype("float32")


def integers(*shape, low=-9, high=9, dtype="int64"):
    return _random.integers(low, high, shape).astype(dtype)


def flags(*shape):
    return _random.random(shape) > 0.5


def array(items, dtype="int64"):
    return np.array(items, dtype)


def weight(*shape, low=None):
    data = normal(*shape) if low is None else uniform(*shape, low=low, high=2)
    return parameter(data)


def parameter(data, name=None):
    return paddle.create_parameter(data.shape, data.dtype, name, default_initializer=paddle.nn.initializer.Assign(data))


def constant(items, dtype="int64"):
    return paddle.assign(array(items, dtype))


def each(names, module=paddle):
    return lambda *inputs: [getattr(module, name)(*inputs) for name in names.split()]


def in_place(names):
    """Each op overwrites a copy of the first input, which is then read under both its names."""

    def function(x, *rest):
        copies = [paddle.assign(x) for _ in names.split()]
        results = [getattr(C, name)(copy, *rest) for name, copy in zip(names.split(), copies, strict=True)]
        return [paddle.assign(item) for item in results + copies]

    return function


def boxes(*shape, side=20):
    corners = uniform(*shape, 2, low=0, high=side)
    return np.concatenate([corners, corners + uniform(*shape, 2, low=1, high=side / 2)], -1)


X, ROW, IMAGE, VOLUME = normal(3, 4, 5, scale=3), normal(5), normal(2, 4, 7, 8), normal(2, 2, 5, 6, 7)
EDGES = array([[-2.5, -1.5, -0.5, 0.0, 0.5, 1.5, 2.5, 30, -30, np.inf, -np.inf, np.nan]] * 2, "float32")
DIVISORS, BIG = array([3, -3, 7, -2, 5]), array([[2**40 + 1, -(2**40) - 3, 18542495, 2**31 - 1, -7]] * 2)
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
set_item = paddle.static.setitem

ELEMENTWISE = {
    "unary": case(each("abs asinh atan cos cosh erf exp expm1 sin sinh square tan tanh"), normal(3, 5)),
    "unary within 1": case(each("acos asin atanh log log2 log10 log1p logit reciprocal rsqrt sqrt"), uniform(3, 5)),
    "acosh": case(lambda x: paddle.acosh(x.abs() + 1), X),
    "edges": case(each("ceil floor round trunc sign isnan isinf isfinite"), EDGES),
    "round to decimals": case(lambda x: [paddle.round(x, 1), C.rint(x)], X),
    "arithmetic": case(each("add subtract multiply divide maximum minimum fmax fmin remainder"), X, ROW),
    "angles": case(lambda x: paddle.atan2(x, x.cos()), X),
    "integers": case(lambda x: each("add subtract multiply floor_divide remainder maximum")(x, constant(DIVISORS)), BIG),
    "integer division": case(lambda x: C.divide(x, constant(DIVISORS)), integers(3, 5)),
    "numbers": case(lambda x: [(x + 2).abs(), 2 - x, x * 0.5, x / 3, 3 / x, -x, x**2, x % 2, x > 1], X),
    "integers and numbers": case(lambda x: [(x + 2).abs(), x * 3, x // 2, x % 32, x * 0.5, -x], integers(3, 5)),
    "powers": case(lambda x, y: [paddle.pow(x, y), paddle.pow(x, 1.5), 2**x], uniform(3, 5), ROW),
    "comparisons": case(each(COMPARISONS), integers(3, 5, low=0, high=3), integers(5, low=0, high=3)),
    "logic": case(each("logical_and logical_or logical_xor bitwise_and bitwise_or"), flags(3, 5), flags(5)),
    "bits": case(each("bitwise_and bitwise_or bitwise_xor logical_and"), integers(3, 5), integers(5)),
    "not": case(lambda x, y: [paddle.logical_not(x), paddle.bitwise_not(x), ~y], flags(3, 5), integers(5)),
    "scale": case(lambda x: [paddle.scale(x, 2, 1), paddle.scale(x, 2, 1, bias_after_scale=False)], X),
    "scale by data": case(lambda x, y: paddle.scale(x, y, 1.0), X, normal(1)),
    "clip": case(lambda x: [x.clip(-1, 2), x.clip(min=0), x.clip(max=1), x.cast("int32").clip(min=-2)], X),
    "clip by data": case(lambda x, y: [paddle.clip(x, y, 2.0), paddle.clip(x, y, y + 1)], X, uniform(1)),
    "cast": case(lambda x: [x.cast(t) for t in ("int32", "int64", "bool", "float16", "float64")], X),
    "where": case(lambda x, y: [paddle.where(x > y, x, y), paddle.masked_fill(x, x > y, 2.0)], X, ROW),
    "sums": case(lambda x, y: [paddle.add_n([x, x * y, x]), paddle.lerp(x, x * y, 0.3)], X, ROW),
    "unary in place": case(in_place("abs_ sqrt_"), uniform(3, 5)),
    "binary in place": case(in_place("add_ remainder_"), X, ROW),
    "comparisons in place": case(in_place("greater_equal_ less_equal_"), flags(3, 5), flags(5)),
    "logic in place": case(lambda x, y: in_place("logical_not_")(x) + in_place("logical_or_")(x, y), flags(3, 5), flags(5)),
    "slopes in place": case(lambda x: in_place("elu_ leaky_relu_")(x, 0.3), X),
    "cast in place": case(lambda x: C.cast_(x * 2, paddle.int32), X),
    "copies": case(lambda x: [paddle.assign(x), C.share_data(x * 2), C.share_data_(x * 3)], X),
    "assign to": case(lambda x: [C.assign_out_(x * 2, y := x + 1).exp(), y * 3], X),
}  # fmt: skip

ACTIVATIONS = {
    "plain": case(each("relu relu6 sigmoid silu swish hardswish hardsigmoid log_sigmoid mish softsign", F), X * 2),
    "shrinks": case(each("tanhshrink hardshrink softshrink hardtanh thresholded_relu", F), X),
    "smooth": case(each("elu celu selu gelu softplus leaky_relu softmax log_softmax", F), X),
    "settings": case(lambda x: [
        F.elu(x, 0.4), F.celu(x, 0.4), F.selu(x, 1.5, 2.0), F.gelu(x, True), F.softplus(x, 2, 3), F.leaky_relu(x, 0.3),
        F.hardsigmoid(x, 0.2, 0.4), paddle.stanh(x, 0.5, 2.0), F.softmax(x, 1), F.thresholded_relu(x, 0.5, -1.0),
    ], X),
    "shrink at its threshold": case(F.hardshrink, EDGES),
    "mish with a threshold": case(lambda x: C.mish(x, 2.0), X),
    "prelu": case(lambda x: [F.prelu(x, weight(1)), F.prelu(x, weight(4)), F.prelu(x, weight(8), "NHWC")], IMAGE),
    "prelu by element": case(lambda x: C.prelu(x, weight(1, 4, 5), "NCHW", "element"), X),
    "gates": case(lambda x: [F.maxout(x, 2), F.maxout(x, 2, -1), C.swiglu(x, None), C.swiglu(x, x + 1)], IMAGE),
    "dropout": case(lambda x: [F.dropout(x, 0.3, training=False, mode=m) for m in ("upscale_in_train", "downscale_in_infer")], X),
}  # fmt: skip

REDUCTIONS = {
    "whole": case(each("sum mean max min amax amin prod logsumexp argmax argmin"), normal(3, 4)),
    "along axes": case(lambda x: [
        f(x, axis, keepdim=keep) for f in (paddle.sum, paddle.mean, paddle.max, paddle.min, paddle.prod)
        for axis, keep in ((1, False), ([0, -1], True))
    ], normal(3, 4, 2)),
    "of integers": case(lambda x: [x.sum(1), (x > 0).sum(), x.sum(dtype="float32"), x.max(1)], integers(3, 4, dtype="int32")),
    "of a scalar": case(lambda x: each("sum mean max")(x.sum()), X),
    "all and any": case(lambda x: [x.all(), x.any(), x.all(1), x.any([0, 1], keepdim=True)], flags(3, 2)),
    "spread": case(lambda x: [C.var(x, [1], True, True, 1), C.std(x, [], False, False, 0), C.mean_all(x)], X),
    "norms": case(lambda x: [paddle.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, np.inf, -np.inf)], X),
    "whole norms": case(lambda x: [paddle.linalg.vector_norm(x, 2, keepdim=True), paddle.norm(x, "fro", [1, 2])], X),
    "positions": case(lambda x: [x.argmax(1), x.argmin(-1, keepdim=True), x.argmax(0, dtype="int32"), x.argmax(keepdim=True)], X),
    "scans": case(lambda x: [x.cumsum(1), x.cumsum(), x.cast("int32").cumsum(0), paddle.cumprod(x / 3, 2)], X),
    "scans from the end": case(lambda x: [C.cumsum(x, 1, False, True, True), C.cumsum(x, -1, False, True, False)], X),
    "sorts": case(lambda x: [paddle.argsort(x, 1), paddle.sort(x, descending=True), paddle.argsort(x, stable=True)], X),
    "topk": case(lambda x: [*paddle.topk(x, 2), *paddle.topk(x, 3, 1, largest=False)], X),
    "nonzero": case(lambda x: [paddle.nonzero(x > 1), paddle.masked_select(x, x > 1)], X),
}  # fmt: skip

CREATION = {
    "sizes": case(lambda x: [paddle.shape(x), C.shape(x), paddle.numel(x)], X),
    "full": case(lambda x: [paddle.full([2, 3], 1.5) + x.sum(), paddle.full([2], 2**40 + 1, "int64"), paddle.full([2], True, "bool")], X),
    "full by sizes": case(lambda x: [paddle.full([paddle.shape(x)[0], 2], 3, "int32"), paddle.full([2], x.sum())], X),
    "full like": case(lambda x: [paddle.full_like(x, -np.inf), paddle.ones_like(x, "int32"), paddle.zeros_like(x)], X),
    "full by batch": case(lambda x: C.full_batch_size_like(x, [2, 1], paddle.float32, 2.5, 0, 1, paddle.CPUPlace()), X),
    "empty": case(lambda x: [set_item(y, slice(None), 1) for y in (paddle.empty([2, 3]), paddle.empty_like(x))], X),
    "values": case(lambda x: [x + constant([1, 2, 3, 4, 5], "float32"), constant([[True], [False]], "bool")], X),
    "values alone": case(lambda x: x + C.assign_value([5], paddle.float32, [1.0, 2, 3, 4, 5], paddle.CPUPlace()), X),
    "ranges": case(lambda x: [paddle.arange(paddle.shape(x)[0]), paddle.arange(1, 9, 3, "int32"), paddle.arange(0, 1, 0.3), paddle.linspace(0, 1, 5), paddle.eye(2, 3)], X),
    "ranges that round": case(lambda x: [x + 1, paddle.arange(1, 1.3, 0.1), paddle.arange(5, 0), paddle.linspace(0, 1, 50, "int32")], X),
    "mask of fractions": case(F.sequence_mask, array([1.5, 3.5], "float32")),
    "one hot": case(lambda x: [F.one_hot(x, 5), F.sequence_mask(x, 6), F.sequence_mask(x)], integers(3, 2, low=0, high=5)),
    "meshgrid": case(lambda x, y: paddle.meshgrid(x, y, x * 2), normal(3), ROW),
}  # fmt: skip

LAYOUT = {
    "reshape": case(lambda x: [x.reshape([0, -1]), x.reshape([-1, 0, 5, 1]), x.reshape([paddle.shape(x)[0] * 2, 10])], X),
    "flatten": case(lambda x: [x.flatten(), x.flatten(1), x.flatten(0, 1), x.sum().flatten()], X),
    "squeeze": case(lambda x: [x.squeeze([1, 2]), x.squeeze(-1), x.squeeze(), x.unsqueeze([0, -1, 2])], normal(3, 1, 4, 1)),
    "squeeze in place": case(lambda x: [C.squeeze_(x * 2, [1]), C.unsqueeze_(x * 3, [0])], normal(3, 1, 4)),
    "transpose": case(lambda x: [x.transpose([2, 0, 1]), paddle.flip(x, [0, -1])], X),
    "roll": case(lambda x: [paddle.roll(x, [1, -2], [0, 2]), paddle.roll(x, 7)], X),
    "expand": case(lambda x, y: [x.expand([2, -1, 4, -1]), y.expand_as(x), *paddle.broadcast_tensors([x, y])], normal(3, 1, 5), ROW),
    "tile": case(lambda x: [paddle.tile(x, [2]), paddle.tile(x, [2, 1, 2, 1]), paddle.repeat_interleave(x, 2, 1)], X),
    "join": case(lambda x: [paddle.concat([x, x * 2], -1), paddle.concat([x, x]), paddle.stack([x, x + 1], -1), paddle.stack([x, x])], X),
    "split": case(lambda x: [*paddle.split(x, [1, -1, 2], 2), *paddle.split(x, 2, 1)], X),
    "unbind": case(lambda x: [*paddle.unbind(x, 1), *paddle.unstack(x, -1)], X),
    "triangles": case(lambda x: [paddle.tril(x), paddle.triu(x, 1)], X),
    "pad": case(lambda x: F.pad(x, [0, 1, 2, 0, 1, 3], value=1.5), X),
    "pad space": case(lambda x: [F.pad(x, [1, 2, 0, 1, 2, 1], m, 0.5, "NCDHW") for m in ("constant", "reflect", "replicate", "circular")], VOLUME),
    "pad an image": case(lambda x: [F.pad(x, [1, 2, 0, 3], m, data_format=f) for m in ("constant", "reflect") for f in ("NCHW", "NHWC")], IMAGE),
    "shuffles": case(lambda x: [F.channel_shuffle(x, 2), F.channel_shuffle(x, 2, "NHWC"), F.pixel_shuffle(x, 2), F.pixel_shuffle(x, 2, "NHWC"), F.pixel_unshuffle(x, 2)], normal(2, 8, 4, 8)),
    "shuffle channel": case(lambda x: C.shuffle_channel(x, 2), normal(2, 6, 2, 2)),
    "temporal shift": fixed(lambda x: [F.temporal_shift(x, 3, 0.3), F.temporal_shift(x, 2, 0.1, data_format="NHWC")], normal(6, 5, 2, 10)),
    "unfold": case(lambda x: F.unfold(x, [2, 3], [2, 1], [1, 0, 2, 1], [1, 2]), IMAGE),
}  # fmt: skip

INDEXING = {
    "slices": case(lambda x: [x[:, 1:3], x[-1], x[:, -1, 2], x[..., None, 1:], x[:, -3:100], x[1, 2, 3], x[:, 3:1]], X),
    "slice by sizes": case(lambda x, y: y[: paddle.shape(x)[0]], normal(3, 2), normal(9, 2)),
    "strides": case(lambda x: [x[:, ::2], x[:, ::-1], x[:, 3:0:-2, 1::3], x[:, -1:-4:-1], x[:, :, 4:-100:-1]], X),
    "strided slice": case(lambda x: [paddle.strided_slice(x, [2], *([n] for n in r)) for r in ((3, -1, -1), (-1, 1, -2), (9, -6, -1), (1, -1, 2))], X),
    "backwards from before the front": case(lambda x: paddle.strided_slice(x, [0], [-4], [-12], [-1]), X),
    "set a number": case(lambda x: [set_item(x + 0, i, 7) for i in (np.s_[:, 1:3], np.s_[-1], np.s_[:, ::2, -1], np.s_[:, ::-2])], X),
    "set a tensor": case(lambda x, y: [set_item(x + 0, i, y) for i in (np.s_[:, 1], np.s_[:, 1::2], np.s_[:, None, 2], np.s_[0, :, ::-1])], X, ROW),
    "set a column": case(lambda x, y: set_item(x + 0, np.s_[:, :, 1], y), X, normal(4)),
    "set, not in place": case(lambda x, y: [
        C.set_value(x, [1], [3], [1], [1], [], [], [1], [2.0]), C.set_value_with_tensor(x, y, [0], [1], [1], [1], [1], []),
    ], X, ROW),
    "gather": case(lambda x, i: [paddle.gather(x, i, 1), paddle.gather(x, i[0], 2), paddle.index_select(x, i, -1), paddle.gather(x, i[:, None], 1)], X, array([3, 0, 3])),
    "gather by coordinates": case(lambda x, i: [paddle.gather_nd(x, i), paddle.gather_nd(x, i[:, :1])], X, array([[1, 3], [0, -1]])),
    "along an axis": fixed(lambda x, i: [paddle.take_along_axis(x, i, 1), paddle.index_sample(x[0], i[0, :, :2].tile([2, 1]))], X, integers(3, 2, 5, low=0, high=4)),
    "put along an axis": fixed(lambda x, i: [paddle.put_along_axis(x, i, x[:, :1] + 1, 1, r) for r in ("assign", "add", "mul")], X, integers(3, 1, 5, low=0, high=4)),
    "embedding": case(lambda i: [F.embedding(i, weight(6, 3)), F.embedding(i, weight(6, 3), padding_idx=1)], array([[0, 1, 5], [1, 2, 2]])),
    "index put": case(lambda x, i, y: [paddle.index_put(x, (i // 3, i), y, add) for add in (False, True)], X, array([3, 0]), ROW),
    "put by mask": case(lambda x: paddle.index_put(x, (x > 1,), paddle.full([1], 9.0)), X),
    "index by tensors": case(lambda x, i: [x[:, i], x[:, i, i], x[x > 1]], X, array([3, 0])),
    "index add": fixed(lambda x, i: paddle.index_add(x, i, 1, x[:, :3]), X, array([3, 0, 3])),
    "scatter": fixed(lambda x, i: [paddle.scatter(x, i[:2], x[1:] * 2), paddle.scatter(x, i, x * 2, False), paddle.scatter_nd_add(x, i[:, None], x)], X, array([2, 0, 2])),
}  # fmt: skip


def recurrent(kind, lengths=False, **settings):
    def function(x, *given):
        layer = getattr(paddle.nn, kind)(5, 3, **settings)
        layer.eval()
        return paddle.utils.flatten(layer(x, None, *given))

    return fixed(function, X, array([4, 1, 3], "int32")) if lengths else case(function, X)


LAYERS = {
    "matmul": case(lambda x, y: [x @ y, paddle.matmul(x, x, True), paddle.matmul(x, x, False, True), y @ y, x @ weight(5, 2)], X, ROW),
    "bmm": case(lambda x: [paddle.bmm(x, x.transpose([0, 2, 1])), paddle.dot(x[0], x[1])], X),
    "linear": case(lambda x: [F.linear(x, weight(5, 2), weight(2)), C.linear_v2(x, weight(2, 5), weight(2), True), paddle.addmm(weight(4, 2), x[0], weight(5, 2), 0.5, 2.0)], X),
    "einsum": case(lambda x, y: [paddle.einsum("bij,j->bi", x, y), paddle.einsum("...ij,...kj", x, x)], X, ROW),
    "lstm": recurrent("LSTM", num_layers=2, direction="bidirect"),
    "lstm with lengths": recurrent("LSTM", lengths=True, direction="bidirect"),
    "gru": recurrent("GRU", num_layers=2),
    "gru with lengths": recurrent("GRU", lengths=True),
    "rnn": recurrent("SimpleRNN", direction="bidirect"),
    "rnn with relu": recurrent("SimpleRNN", activation="relu", time_major=True),
    "batch norm": case(lambda x: [F.batch_norm(x, weight(n), weight(n, low=0.5), weight(n), weight(n), data_format=f) for n, f in ((4, "NCHW"), (8, "NHWC"))], IMAGE),
    "batch norm, not in place": case(lambda x: C.batch_norm(x, weight(4), weight(4, low=0.5), None, None, True, 0.9, 1e-3, "NCHW", True, False)[0], X),
    "affine channel": case(lambda x: [C.affine_channel(x, weight(n), weight(n), f) for n, f in ((4, "NCHW"), (8, "NHWC"))], IMAGE),
    "layer norm": case(lambda x: [F.layer_norm(x, 5, weight(5), weight(5)), F.layer_norm(x, [4, 5], weight(20), None, 1e-3)], X),
    "group norm": case(lambda x: [F.group_norm(x, 2, 1e-3, weight(n), weight(n), f) for n, f in ((4, "NCHW"), (8, "NHWC"))], IMAGE),
    "instance norm": case(lambda x: [F.instance_norm(x, weight=weight(4), bias=weight(4)), F.instance_norm(x[:, :, 0])], IMAGE),
    "norms of one pixel": fixed(lambda x: [F.instance_norm(x), F.group_norm(x, 4)], IMAGE[:1, :, :1, :1]),
    "normalize": case(lambda x: [F.normalize(x), C.norm(x, 1, 1e-3, False)[0]], X),
}  # fmt: skip

POOLS = (F.max_pool2d, F.avg_pool2d, partial(F.avg_pool2d, exclusive=False))


def resizes(mode, sizes, **settings):
    ways = [{"size": [*sizes[:-1], 1 + (mode == "bicubic")]}, {"size": sizes}, {"scale_factor": 1.6}]
    corners = [{}] if mode == "nearest" else [{}, {"align_corners": True}, {"align_mode": 1}]
    return lambda x: [F.interpolate(x, mode=mode, **way, **corner, **settings) for way in ways for corner in corners]


WINDOWS = {
    "conv": case(lambda x: [F.conv2d(x, weight(6, 2, 3, 2), weight(6), [2, 1], [1, 2], [1, 2], 2), F.conv2d(x, weight(2, 4, 3, 3), padding=[1, 0, 2, 1])], IMAGE),
    "conv, same and valid": case(lambda x: [F.conv2d(x, weight(2, 4, 3, 2), None, 2, p, d) for p in ("SAME", "VALID") for d in (1, 2)], IMAGE),
    "conv, channels last": case(lambda x: F.conv2d(x, weight(3, 8, 2, 3), weight(3), 1, 1, data_format="NHWC"), IMAGE),
    "conv of one axis": case(lambda x: [F.conv1d(x, weight(2, 4, 3), weight(2), 2, 1), F.conv1d_transpose(x, weight(4, 2, 3), stride=2)], X),
    "depthwise": case(lambda x: C.depthwise_conv2d(x, weight(8, 1, 3, 3), [1, 1], [1, 1], "EXPLICIT", 4, [1, 1], "NCHW"), IMAGE),
    "conv of three axes": case(lambda x: [F.conv3d(x, weight(3, 2, 2, 3, 2), weight(3), 2, 1), F.conv3d_transpose(x, weight(2, 3, 2, 3, 2), None, 2, 1, 1)], VOLUME),
    "transposed": case(lambda x: [
        F.conv2d_transpose(x, weight(4, 3, 3, 2), weight(6), 2, 1, [1, 0], groups=2), F.conv2d_transpose(x, weight(4, 2, 3, 3), None, 2, [1, 0, 0, 2], dilation=2),
        F.conv2d_transpose(x, weight(4, 2, 3, 3), None, 2, output_size=[16, 17]), F.conv2d_transpose(x, weight(4, 2, 3, 3), None, 2, "SAME"),
        F.conv2d_transpose(x, weight(8, 2, 2, 2), None, 2, data_format="NHWC"),
    ], IMAGE),
    "depthwise transposed": case(lambda x: C.depthwise_conv2d_transpose(x, weight(4, 1, 3, 3), [2, 2], [1, 1], [], [], "EXPLICIT", 4, [1, 1], "NCHW"), IMAGE),
    "pools": case(lambda x: [pool(x, 3, 2, 1, ceil_mode=ceil) for pool in POOLS for ceil in (False, True)], IMAGE),
    "uneven pools": case(lambda x: [pool(x, [3, 2], 2, padding) for pool in POOLS for padding in ("SAME", "VALID", [0, 2, 1, 0])], IMAGE),
    "pools, channels last": case(lambda x: [pool(x, 2, data_format="NHWC") for pool in POOLS], IMAGE),
    "pools larger than the image": case(lambda x: [*(pool(x, [8, 2], [3, 2]) for pool in POOLS), *F.max_pool2d(x, 3, 2, 2, True)], IMAGE),
    "adaptive pools": case(lambda x: [pool(x, size) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for size in (1, [3, 4])], IMAGE),
    "pools with positions": case(lambda x: [*F.max_pool2d(x, 3, 2, 1, True), *F.max_pool3d(x[:, None], 2, return_mask=True)], IMAGE),
    "pools of three axes": case(lambda x: [F.max_pool3d(x, 2), F.avg_pool3d(x, 3, 2, 1), F.adaptive_avg_pool3d(x, [2, 3, 1])], VOLUME),
    "nearest": case(resizes("nearest", [9, 5]), IMAGE),
    "nearest at corners": case(lambda x: C.nearest_interp(x, None, None, None, "NCHW", 0, 13, 5, [], "nearest", True, 1), IMAGE),
    "nearest by fractions": case(lambda x: [F.interpolate(x.tile([16]), scale_factor=scale) for scale in (0.3, 0.6, 1.1, 1.2)], IMAGE),
    "resize to the same size": case(lambda x: [F.interpolate(x, scale_factor=1.1, mode=m).abs() for m in ("nearest", "bilinear")], IMAGE),
    "bilinear": case(resizes("bilinear", [9, 5]), IMAGE),
    "bicubic": case(resizes("bicubic", [9, 5]), IMAGE),
    "linear resize": case(resizes("linear", [9], data_format="NCW"), X),
    "trilinear": case(resizes("trilinear", [3, 8, 5], data_format="NCDHW"), VOLUME),
    "resize, channels last": case(lambda x: F.interpolate(x, scale_factor=[2, 3], mode="bilinear", data_format="NHWC"), IMAGE),
    "resize by sizes": case(lambda x: [F.interpolate(x, paddle.shape(x)[:2] * 2), F.interpolate(x, [paddle.shape(x)[0] + 1, 3], mode="bilinear")], IMAGE),
    "grid sample": fixed(lambda x, grid: [
        F.grid_sample(x, grid, mode, padding, corners) for mode, padding, corners in
        (("bilinear", "zeros", True), ("bilinear", "border", False), ("bilinear", "reflection", False), ("nearest", "zeros", False))
    ], IMAGE, normal(2, 3, 4, 2)),
    "affine grid": fixed(lambda x: [F.affine_grid(x, [2, 1, 3, 4], corners) for corners in (True, False)], normal(2, 2, 3)),
}  # fmt: skip


def suppressed(threshold=0.3, top=20, keep=15, normalized=True, background=0):
    def function(found, scores, counts=None):
        return C.multiclass_nms3(found, scores, counts, threshold, top, keep, 0.3, normalized, 1.0, background)

    return function


ANCHORS = boxes(3, 4, 2)
REGIONS, COUNTS = boxes(5, side=14) - 2, array([2, 3], "int32")
DETECTION = {
    "anchors": case(lambda x: C.anchor_generator(x, [32.0, 64.0], [0.5, 1.0, 2.0], [0.1, 0.1, 0.2, 0.2], [16.0, 8.0], 0.5), IMAGE),
    "prior boxes": case(lambda x, image: [
        *V.prior_box(x, image, [2.0, 4.0], [5.0, 8.0], [1.0, 2.0], flip=True, clip=True),
        *V.prior_box(x, image, [2.0], [5.0], [3.0], steps=[2.0, 3.0], min_max_aspect_ratios_order=True),
    ], IMAGE, normal(2, 1, 14, 20)),
    "decoded boxes": fixed(lambda x, prior: [
        V.box_coder(prior, [0.1, 0.1, 0.2, 0.2], x, "decode_center_size", False), V.box_coder(prior, prior / 30, x, "decode_center_size", axis=1),
    ], normal(3, 3, 4), boxes(3)),
    "yolo": fixed(lambda x, size: [
        *V.yolo_box(x[:, 2:], size, [10, 13, 16, 30], 2, 0.4, 8, scale_x_y=1.1), *V.yolo_box(x, size, [10, 13, 16, 30], 2, 0.4, 8, False, iou_aware=True, iou_aware_factor=0.3),
    ], normal(2, 16, 3, 4), array([[40, 60], [30, 32]], "int32")),
    "nms": fixed(suppressed(), boxes(2, 40), uniform(2, 3, 40)),
    "nms in pixels": fixed(suppressed(0.1, -1, -1, False, -1), boxes(2, 600, side=40), uniform(2, 2, 600, low=0)),
    "nms of nothing": fixed(suppressed(2.0), boxes(2, 10), uniform(2, 3, 10)),
    "nms by region": fixed(suppressed(keep=9), boxes(30, 3), uniform(30, 3), array([18, 0, 12], "int32")),
    "plain nms": fixed(lambda found: V.nms(found, 0.2), boxes(30)),
    "proposals": fixed(lambda scores, deltas, sizes: [
        item for pixels, least in ((True, 2.0), (False, 100.0)) for item in
        V.generate_proposals(scores, deltas, sizes, parameter(ANCHORS), paddle.ones([3, 4, 2, 4]), 20, 9, 0.4, least, pixel_offset=pixels, return_rois_num=True)
    ], uniform(2, 2, 3, 4), normal(2, 8, 3, 4), array([[20, 25], [15, 12]], "float32")),
    "levels": fixed(lambda found, counts: paddle.utils.flatten(V.distribute_fpn_proposals(found, 2, 5, 4, 8, True, counts)), boxes(5), COUNTS),
    "roi align": fixed(lambda x, found, counts: [V.roi_align(x, found, counts, (2, 3), 0.5, ratio, aligned) for ratio in (2, -1) for aligned in (True, False)], IMAGE, REGIONS, COUNTS),
    "deformable": fixed(lambda x, offset, mask: [
        V.deform_conv2d(x, offset, weight(6, 2, 3, 2), weight(6), 2, 1, 1, 2, 2, mask), V.deform_conv2d(x, offset[:, :12], weight(3, 4, 3, 2), None, 2, 1),
    ], IMAGE, normal(2, 24, 4, 5), uniform(2, 12, 4, 5)),
}  # fmt: skip


def linear_quantization(x, scale, axis, largest=127, rounding=0, observer=False):
    settings = (
        paddle.zeros([1]),
        paddle.ones([1]),
        paddle.ones([1]),
        axis,
        8,
        -largest - 1,
        largest,
        rounding,
        True,
        observer,
    )
    return C.quantize_linear(x, scale, *settings)[:1]


def learned_range(x, scale):
    state = paddle.ones([1]), paddle.ones([1])
    return [
        C.fake_quantize_moving_average_abs_max(x, scale, *state, 0.9, 8, True, 1)[0],
        C.fake_quantize_dequantize_moving_average_abs_max(x, scale, *state, 0.9, 8, True, 0)[0],
        C.fake_quantize_range_abs_max(x, scale, paddle.zeros([1], "int64"), 10, 8, True, 1)[0],
    ]


RANGE, RANGES = array([4.0], "float32"), uniform(4, low=2, high=6)
QUANTIZATION = {
    "linear quantization": case(lambda x, one, several: [
        *linear_quantization(x, one, -1), *linear_quantization(x, several, 1), *linear_quantization(x, one, -1, 7, 1),
        *linear_quantization(x, one, -1, observer=True),
    ], X, RANGE, RANGES),
    "fp8 quantization": case(lambda x, one: linear_quantization(x, one, -1, 448), X, RANGE),
    "learned range": case(learned_range, X, RANGE),
    "dequantization": case(lambda x, one, several: [
        C.fake_dequantize_max_abs(x, one, 127.0), C.fake_channel_wise_dequantize_max_abs(x, [several], [8], 1, 1),
        C.fake_channel_wise_dequantize_max_abs(x, [several, one], [8, 8], 0, 1),
    ], X, RANGE, RANGES),
}  # fmt: skip

cond, while_loop = paddle.static.nn.cond, paddle.static.nn.while_loop


def counted(x, count):
    step = lambda i, y: [i + 1, y * 0.5 + x]  # noqa: E731
    return while_loop(lambda i, y: i < count, step, [paddle.zeros([1], "int64"), x + 1])[1]


def halved(x):
    step = lambda y: [cond(y.mean() > 0, lambda: y / 2, lambda: y / -3)]  # noqa: E731
    return while_loop(lambda y: y.abs().max() > 1, step, [x + 0])


def collected(x):
    items = paddle.tensor.create_array("float32")

    def step(i, items):
        paddle.tensor.array_write(x * i.cast("float32"), i, items)
        return [paddle.increment(i), items]

    _, items = while_loop(lambda i, _: i < 3, step, [paddle.zeros([1], "int64"), items])
    joined = paddle.tensor.manipulation.tensor_array_to_tensor(items, 1)[0]
    return [
        joined,
        paddle.tensor.array_read(items, paddle.ones([1], "int64")),
        paddle.tensor.array_length(items),
        items[2],
    ]


def overwritten(x):
    y = x + 1
    z = cond(x.sum() > 0, lambda: paddle.assign(x * 2, y).exp(), lambda: x * 3)
    return [z, y * 5]


def branches(x):
    w = weight(5)
    return cond(x.sum() > 0, lambda: (x * w, x + 1), lambda: (x - 1, x.exp()))


CONTROL = {
    "if, taken": case(branches, uniform(3, 5)),
    "if, not taken": case(branches, -uniform(3, 5)),
    "if on a size": case(lambda x: cond(paddle.shape(x)[1] > 2, lambda: x * 2, lambda: x + 1), X),
    "if with two shapes": case(lambda x: cond(x.sum() > 0, lambda: x[:, :2], lambda: x[:, 1:]), uniform(3, 5)),
    "if that overwrites": case(overwritten, uniform(3, 5)),
    "while, fixed": case(lambda x: counted(x, paddle.full([1], 3, "int64")), X),
    "while, by a size": case(lambda x: counted(x, paddle.shape(x)[:1].cast("int64")), X),
    "while, by data": case(halved, X),
    "while, into a list": case(collected, X),
}

CASES = (
    ELEMENTWISE
    | ACTIVATIONS
    | REDUCTIONS
    | CREATION
    | LAYOUT
    | INDEXING
    | LAYERS
    | WINDOWS
    | DETECTION
    | QUANTIZATION
    | CONTROL
)
