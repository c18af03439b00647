"""Reads a program in PIR's JSON form, which Paddle 3 writes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from msgspec import Struct, field

from kilnrt.core import limits
from kilnrt.frontends.imported.graph import Block, Declared, Node
from kilnrt.frontends.paddle.schema import DTYPES, Malformed
from kilnrt.frontends.paddle.scope import Program, Scope, Step, declared_shape, layer_path

_DIALECTS = {"0": "builtin.", "1": "", "2": "cf."}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_ELEMENT_TYPES = {
    "bool": torch.bool, "i8": torch.int8, "ui8": torch.uint8, "i16": torch.int16, "i32": torch.int32,
    "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "c64": torch.complex64, "c128": torch.complex128, "f8e4m3fn": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2,
}  # fmt: skip
_PLAIN = {"bool": bool, "i32": int, "i64": int, "f32": float, "f64": float, "str": str, "intarray": list[int]}
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
# Attributes that say nothing of an op's result.
_NOTES = frozenset({"struct_name", "place", "op_role", "chunk_id", "origin_id", "op_dist_attr", "stop_gradient"})
_NO_EFFECT = frozenset({"builtin.shadow_output", "cf.stack_create", "cf.tuple_push", "print"})
# An op named with a final _ overwrites its first operand with its first result. These overwrite other operands.
_OVERWRITES = {"assign_out": 1} | dict.fromkeys(("batch_norm", "sync_batch_norm", "rnn", "share_data"))
_UPDATES_STATISTICS = ("quantize", "moving_average")


class _Tagged(Struct, omit_defaults=True):
    kind: str = field(name="#")
    data: Any = field(name="D", default=None)
    not_finite: str | None = field(name="VD", default=None)


class _Attribute(Struct):
    name: str = field(name="N")
    value: _Tagged = field(name="AT")


class _Value(Struct, omit_defaults=True):
    id: int = field(name="%")
    type: _Tagged | None = field(name="TT", default=None)


class _Argument(Struct):
    id: int = field(name="#")
    type: _Tagged | None = field(name="TT", default=None)


class _Op(Struct):
    name: str = field(name="#")
    attributes: list[_Attribute | int | str] = field(name="A", default=[])
    operands: list[_Value] = field(name="I", default=[])
    results: list[_Value] | _Value = field(name="O", default=[])
    flags: list[_Attribute | int] = field(name="OA", default=[])
    regions: list[_Region] | msgspec.UnsetType = msgspec.UNSET


class _Block(Struct):
    ops: list[_Op]
    args: list[_Argument] = field(default_factory=list)
    name: str = field(name="#", default="block_0")


class _Region(Struct):
    blocks: list[_Block]
    name: str = field(name="#", default="region_0")


class _Module(Struct):
    regions: list[_Region]


class _Header(Struct):
    magic: str
    version: int
    trainable: bool = False


class _File(Struct):
    base_code: _Header
    program: _Module


def read_pir(data: bytes) -> Program:
    limits.NODES.require(data.count(b'"O"'), "it", Malformed)  # The key of an op's results. Decoding takes far longer.
    try:
        file = msgspec.json.decode(data, type=_File)
        if file.base_code.magic != "pir":
            raise Malformed("it is JSON, but not a Paddle program")
        return _Reader(file.base_code).read(_only_block(file.program.regions))
    except msgspec.ValidationError as error:
        if b'"base_code"' not in data:
            raise Malformed("it is JSON, but not a Paddle program") from None
        raise Malformed(f"it is damaged ({error!s:.200})") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Malformed("it is cut short" if "truncated" in str(error) else f"it is not JSON ({error})") from None
    except RecursionError:
        raise Malformed("its JSON is nested too deeply") from None


class _Reader:
    def __init__(self, header: _Header) -> None:
        self._header = header
        self._program = Program(is_pir=True)
        self._types: dict[int, _Tagged | None] = {}
        self._variables: dict[int, str] = {}
        self._columns: list[tuple[int, Declared]] = []
        self._fetched: list[tuple[int, str, str]] = []

    def read(self, block: _Block) -> Program:
        scope, program = Scope(), self._program
        ops = list(_all_ops(block))
        limits.NODES.require(len(ops), "it", Malformed)
        self._block(block, scope)
        program.op_names = set(map(_name, ops))
        if "dequantize_linear" in program.op_names:
            program.misread = "in a PIR program, its dequantize_linear quantises instead"
        program.inputs = [declared for _, declared in sorted(self._columns, key=lambda pair: pair[0])]
        fetched = sorted(self._fetched, key=lambda item: item[0])
        program.results, outputs = [name for _, name, _ in fetched], [value for *_, value in fetched]
        program.main = Block([declared.name for declared in program.inputs], scope.nodes, outputs)
        return program

    def _variable(self, id: int) -> str:
        return self._variables.get(id, f"%{id}")

    def _block(self, block: _Block, scope: Scope) -> list[str]:
        """Returns the variables that the block yields."""
        for op in block.ops:
            name = _name(op)
            results = op.results if isinstance(op.results, list) else [op.results]
            self._types.update((result.id, result.type) for result in results)
            if name == "cf.yield":
                return [self._variable(operand.id) for operand in op.operands]
            if name in ("p", "data", "feed"):
                self._source(name, op, results, scope)
            elif name in _NO_EFFECT:
                self._variables.update((r.id, self._variable(o.id)) for r, o in zip(results, op.operands, strict=False))
            else:
                self._op(name, op, results, scope)
        return []

    def _source(self, kind: str, op: _Op, results: list[_Value], scope: Scope) -> None:
        attributes = _attributes(op.attributes)
        name = op.attributes[-1] if kind == "p" and op.attributes else attributes.get("name")
        if not isinstance(name, str) or len(results) != 1:
            raise Malformed("it has an input or a parameter without a name")
        declared = _declared(name, results[0].type)
        if kind == "p" and op.flags[:1] == [0]:
            # It is not persistable, so not stored. An RNN's dropout state is one such, which inference never reads.
            scope.nodes.append(Node("empty", [], [scope.write(self._variable(results[0].id))], {"shape": [0]}, name))
            return
        is_parameter = kind == "p" or (kind == "data" and _attributes(op.flags).get("persistable") == [True])
        if is_parameter:
            self._program.parameters[name] = declared
        else:
            self._columns.append((_column(attributes, len(self._columns)), declared))
        self._variables[results[0].id] = name
        scope.define(name, name, is_parameter)

    def _op(self, name: str, op: _Op, results: list[_Value], scope: Scope) -> None:
        given = _attributes(op.attributes)
        attributes = {key: value for key, value in given.items() if key not in _NOTES}
        inputs = [scope.read(self._variable(operand.id)) if operand.id else None for operand in op.operands]
        node = Node(name.removesuffix("_"), inputs, [], attributes, module=layer_path(given.get("struct_name")))
        node.name = scope.fresh(node.op)
        if name.endswith("_") and not any(word in name for word in _UPDATES_STATISTICS):
            position = _OVERWRITES.get(node.op, 0)
            if position is not None and results and position < len(inputs) and inputs[position]:
                self._variables[results[0].id] = self._variable(op.operands[position].id)
        variables = [self._variable(result.id) for result in results]
        if name == "fetch":
            if len(inputs) != 1 or inputs[0] is None or scope.depth:
                raise Malformed("it has a fetch op without a value")
            column = _column(attributes, len(self._fetched))
            self._fetched.append((column, str(attributes.get("name", f"output_{column}")), inputs[0]))
        elif name == "if":
            arms = [(Scope(scope), _only_block([region])) for region in op.regions or ()]
            node.attributes = {}
            scope.branch(node, [(arm, self._block(block, arm)) for arm, block in arms], variables)
        elif name == "while":
            body, block = Scope(scope, repeats=True), _only_block(op.regions or [])
            self._types.update((argument.id, argument.type) for argument in block.args)
            arguments = [body.write(self._variable(argument.id)) for argument in block.args]
            node.attributes = {}
            scope.loop(node, body, arguments, self._block(block, body), variables)
        else:
            pairs = zip(variables, results, strict=True)
            node.outputs = [scope.write(variable) if _is_present(result) else None for variable, result in pairs]
            node.shapes = [_shape(result.type) for result in results]
            scope.nodes.append(node)
            self._program.steps[node.name] = partial(self._alone, op, results)

    def _alone(self, op: _Op, results: list[_Value]) -> Step:
        """A program of this one op, which takes its tensor operands and returns its tensor results."""
        ids = iter(range(1, 1 << 30))
        ops: list[_Op] = []
        operands = []
        for operand in op.operands:
            kind = self._types.get(operand.id)
            kinds: Sequence[_Tagged | None] = (_items(kind) or (kind,)) if operand.id else ()
            parts = [_Value(next(ids), item) for item in kinds]
            ops += [_data_op(part) for part in parts]
            if _items(kind):
                ops.append(_Op("0.combine", [], parts, parts := [_Value(next(ids), kind)]))
            operands.append(_Value(parts[0].id if parts else 0))
        renamed = [_Value(next(ids) if result.id else 0, result.type) for result in results]
        ops.append(_Op(op.name, op.attributes, operands, renamed))
        for column, value in enumerate(list(_tensors_of(renamed, ops, ids))):
            named = [_text("name", f"result_{column}"), _Attribute("col", _Tagged("0.a_i32", column))]
            ops.append(_Op("1.fetch", [*named], [_Value(value.id)], [_Value(next(ids), value.type)]))
        header = _Header("pir", self._header.version)
        counts = [(len(_items(result.type)) or None) if _is_present(result) else 0 for result in results]
        return Step(msgspec.json.encode(_File(header, _Module([_Region([_Block(ops)])]))), counts)


def _name(op: _Op) -> str:
    dialect, _, name = op.name.partition(".")
    return _DIALECTS[dialect] + name if dialect in _DIALECTS else op.name


def _all_ops(block: _Block) -> Iterator[_Op]:
    """Also those that kilnrt would never reach."""
    pending = [block]
    while pending:
        for op in pending.pop().ops:
            yield op
            pending += [inner for region in op.regions or () for inner in region.blocks]


def _tensors_of(results: list[_Value], ops: list[_Op], ids: Iterator[int]) -> Iterator[_Value]:
    for result in filter(_is_present, results):
        parts = [_Value(next(ids), item) for item in _items(result.type)]
        if parts:
            ops.append(_Op("0.split", [], [_Value(result.id)], parts))
        yield from parts or [result]


def _data_op(value: _Value) -> _Op:
    declared = _declared(f"operand_{value.id}", value.type)
    attributes: list[_Attribute | int | str] = [
        _text("name", declared.name),
        _Attribute("shape", _Tagged("1.a_intarray", [-1 if size is None else size for size in declared.shape or ()])),
        _Attribute("dtype", _Tagged("1.a_dtype", str(declared.dtype).removeprefix("torch."))),
        _Attribute("place", _Tagged("1.a_place", [0, 0, ""])),
    ]
    return _Op("1.data", attributes, [], [value])


def _text(name: str, text: str) -> _Attribute:
    return _Attribute(name, _Tagged("0.a_str", text))


def _is_present(value: _Value) -> bool:
    return bool(value.id) and value.type is not None and value.type.kind != "NULL"


def _items(kind: _Tagged | None) -> list[_Tagged]:
    """The types in a list, or none if this is no list."""
    return msgspec.convert(kind.data, list[_Tagged]) if kind and kind.kind == "0.t_vec" else []


def _only_block(regions: list[_Region]) -> _Block:
    if len(regions) != 1 or len(regions[0].blocks) > 1:
        raise Malformed("it has a region that is not one block")
    return regions[0].blocks[0] if regions[0].blocks else _Block([])


def _column(attributes: dict[str, Any], default: int) -> int:
    return msgspec.convert(attributes.get("col", default), int)


def _shape(kind: _Tagged | None) -> tuple[int | None, ...] | None:
    if kind is None or kind.kind != "0.t_dtensor":
        return None
    return declared_shape(msgspec.convert(kind.data, tuple[Any, list[int], Any, Any, Any])[1])


def _declared(name: str, kind: _Tagged | None) -> Declared:
    if kind is None or (shape := _shape(kind)) is None:
        raise Malformed(f"{name!r:.80} is not a dense tensor")
    element = msgspec.convert(kind.data[0], _Tagged)
    dtype = _ELEMENT_TYPES.get(element.kind.removeprefix("0.t_"))
    if dtype is None:
        raise Malformed(f"{name!r:.80} has the unknown type {element.kind!r:.40}")
    return Declared(name, dtype, shape)


def _attributes(items: list[Any]) -> dict[str, Any]:
    found = {}
    for item in items:
        if isinstance(item, _Attribute):
            try:
                found[item.name] = _value(item.value)
            except msgspec.ValidationError as error:
                raise Malformed(f"its attribute {item.name!r:.60} is damaged ({error!s:.200})") from None
    return found


def _value(tagged: _Tagged) -> Any:
    kind = tagged.kind.partition(".a_")[2]
    if tagged.not_finite is not None:
        if tagged.not_finite not in _NOT_FINITE:
            raise Malformed(f"it has the unknown number {tagged.not_finite!r:.40}")
        return _NOT_FINITE[tagged.not_finite]
    if kind == "array":
        return [_value(item) for item in msgspec.convert(tagged.data, list[_Tagged])]
    if kind == "dtype":
        name = msgspec.convert(tagged.data, str)
        if name not in _DTYPES and not name.startswith("Undefined"):
            raise Malformed(f"it names the unknown type {name!r:.40}")
        return _DTYPES.get(name)
    if kind == "scalar":
        return msgspec.convert(tagged.data, tuple[str, bool | int | float])[1]
    return msgspec.convert(tagged.data, _PLAIN.get(kind, Any))
