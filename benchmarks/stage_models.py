"""Models of any number of ops, in several shapes of graph, and the residual stack as a file of each format."""

import torch
import torch.nn.functional as F
from torch import nn

import kilnrt

STACK_WIDTH, NARROW, ROWS = 384, 16, 8


class Block(nn.Module):
    OPS = 5

    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Chain(nn.Module):
    """No weights and no products, so nothing ends a run of fusable ops."""

    def __init__(self, ops):
        super().__init__()
        self.turns = ops // 5

    def forward(self, x):
        for _ in range(self.turns):
            x = (torch.tanh(x) * 1.01 + x).transpose(0, 1).clamp(-1, 1)
        return x


class Fan(nn.Module):
    """One value that every layer reads, and a result for each."""

    def __init__(self, ops):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(NARROW, NARROW) for _ in range(ops // 2))

    def forward(self, x):
        results = [head(x).relu() for head in self.heads]
        return torch.cat(results), results


class Broken(nn.Module):
    """A small region, then an op that neither TensorRT nor the fused back end takes."""

    OPS = 5

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(NARROW, NARROW), nn.Linear(NARROW, NARROW)

    def forward(self, x):
        return torch.special.bessel_j0(self.second(self.first(x).relu()) + x)


class Attention(nn.Module):
    """Spelled out, for the passes to find."""

    OPS = 20

    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(NARROW), nn.Linear(NARROW, NARROW)
        self.projections = nn.ModuleList(nn.Linear(NARROW, NARROW) for _ in range(3))

    def forward(self, x):
        normed, (batch, length, _) = self.norm(x), x.shape
        q, k, v = (layer(normed).view(batch, length, 2, -1).transpose(1, 2) for layer in self.projections)
        mixed = (q @ k.transpose(2, 3) * 0.25).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).reshape(batch, length, -1)).tanh()


class Convolution(nn.Module):
    """It writes in place, so export has to functionalise it, and has an op that TensorRT takes only in pieces."""

    OPS = 5

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(NARROW, NARROW, 3, padding=1), nn.BatchNorm2d(NARROW)

    def forward(self, x):
        return torch.lerp(x, F.relu_(self.norm(self.conv(x)).add_(x)), 0.1)


class Unrolled(nn.Module):
    """A loop in Python: one op with a result for each turn, one with an operand for each, and shared weights."""

    OPS = 5

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(NARROW, NARROW)

    def forward(self, x):
        states = [x[0]]
        for step in x.unbind():
            states.append(F.dropout((self.cell(states[-1]) + step).tanh(), training=False))
        return torch.stack(states)


def _repeated(block, ops, *args):
    return nn.Sequential(*(block(*args) for _ in range(ops // block.OPS)))


def _rows(width):
    return torch.randn(ROWS, width)


def _heavy(ops):
    """Ten ops with the weights of a stack of `ops`."""
    width = round(STACK_WIDTH * (ops / 10) ** 0.5 / 8) * 8
    return _repeated(Block, 10, width), _rows(width)


_VARYING = kilnrt.Input((kilnrt.Dim("batch", opt=2, max=8), kilnrt.Dim("length", opt=16, max=64), NARROW))
SHAPES = {
    "stack": lambda ops: (_repeated(Block, ops, STACK_WIDTH), _rows(STACK_WIDTH)),
    "narrow": lambda ops: (_repeated(Block, ops, NARROW), _rows(NARROW)),
    "heavy": _heavy,
    "chain": lambda ops: (Chain(ops), _rows(ROWS)),
    "fan": lambda ops: (Fan(ops), _rows(NARROW)),
    "broken": lambda ops: (_repeated(Broken, ops), _rows(NARROW)),
    "unrolled": lambda ops: (Unrolled(), torch.randn(ops // Unrolled.OPS, ROWS, NARROW)),
    "dynamic": lambda ops: (_repeated(Attention, max(ops, Attention.OPS)), _VARYING),
    "convolutions": lambda ops: (_repeated(Convolution, ops), torch.randn(1, NARROW, 8, 8)),
}


def write_pt2(stack, x, path):
    torch.export.save(torch.export.export(stack, (x,)), path)


def write_onnx(stack, x, path):
    """With the weights in a file of their own, as they must be past 2 GB."""
    import onnx
    from onnx import helper

    nodes, weights, last = [], [], "x"
    with (data := path.with_suffix(".data")).open("wb") as file:
        for name, tensor in stack.state_dict().items():
            place = {"location": data.name, "offset": file.tell(), "length": file.write(tensor.cpu().numpy().data)}
            weights.append(weight := onnx.TensorProto(name=name, dims=tensor.shape, data_type=onnx.TensorProto.FLOAT))
            weight.data_location = onnx.TensorProto.EXTERNAL
            for key, setting in place.items():
                weight.external_data.add(key=key, value=str(setting))
    for n in range(len(stack)):
        nodes += [
            helper.make_node("LayerNormalization", [last, f"{n}.norm.weight", f"{n}.norm.bias"], [f"normed{n}"]),
            helper.make_node("Gemm", [f"normed{n}", f"{n}.up.weight", f"{n}.up.bias"], [f"up{n}"], transB=1),
            helper.make_node("Gelu", [f"up{n}"], [f"gelu{n}"]),
            helper.make_node("Gemm", [f"gelu{n}", f"{n}.down.weight", f"{n}.down.bias"], [f"down{n}"], transB=1),
            helper.make_node("Add", [last, f"down{n}"], [last := f"sum{n}"]),
        ]
    given, result = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)] for name in ("x", last))
    graph = helper.make_graph(nodes, "stack", given, result, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), path)


def write_paddle(stack, x, path):
    """The same layers with weights of Paddle's own, in which a linear layer is two ops."""
    import paddle

    paddle.enable_static()
    main, startup, width = paddle.static.Program(), paddle.static.Program(), x.shape[-1]
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        last = given = paddle.static.data("x", list(x.shape))
        for _ in stack:
            norm, up, down = paddle.nn.LayerNorm(width), paddle.nn.Linear(width, width), paddle.nn.Linear(width, width)
            last = last + down(paddle.nn.functional.gelu(up(norm(last))))
        (executor := paddle.static.Executor("cpu")).run(startup)
        paddle.static.save_inference_model(str(path.with_suffix("")), [given], [last], executor, program=main)
    paddle.disable_static()
