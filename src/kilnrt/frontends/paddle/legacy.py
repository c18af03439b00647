"""Reads a `.pdmodel` program, the form of Paddle 1 and 2, into PIR's ops."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from kilnrt.core import limits
from kilnrt.frontends.imported.graph import Block, Declared, Node
from kilnrt.frontends.paddle import schema
from kilnrt.frontends.paddle.legacy_table import BROADCASTING, FORMS, REDUCTIONS, Form
from kilnrt.frontends.paddle.ops import OPS
from kilnrt.frontends.paddle.schema import Malformed, dtype_of
from kilnrt.frontends.paddle.scope import Program, Scope, Step, declared_shape, layer_path

_NOTES = re.compile(r"op_(role|role_var|namescope|callstack|device)|with_quant_attr|use_(mkldnn|onednn|cudnn)")
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}
# Before Paddle 2.5 had scalars, these gave a vector of one element. The variable's declared shape tells.
_GAVE_VECTORS = ("slice", "strided_slice", "squeeze", "numel", "argmax", "argmin", "p_norm", "logsumexp", *REDUCTIONS)
_PADDLE_3 = 3_000_000
_NO_EFFECT = ("assert", "shadow_output")


@dataclass(frozen=True)
class _Variable:
    """An attribute whose value is computed."""

    names: str | list[str]


class _Op:
    def __init__(self, message: Any) -> None:
        self.message, self.type = message, _text(message.type)
        self.inputs = {_text(slot.name): list(map(_text, slot.variables)) for slot in message.inputs}
        self.outputs = {_text(slot.name): list(map(_text, slot.variables)) for slot in message.outputs}
        self.attributes = {_text(a.name): _attribute(a) for a in message.attributes if a.name != "op_callstack"}

    def one(self, slot: str, of_outputs: bool = False) -> str:
        variables = (self.outputs if of_outputs else self.inputs).get(slot, [])
        if len(variables) != 1:
            raise Malformed(f"its op {self.type!r:.60} does not have one {slot}")
        return variables[0]

    def whole_number(self, name: str, default: int | None = None) -> int:
        value = self.attributes.get(name, default)
        if not isinstance(value, int):
            raise Malformed(f"its op {self.type!r:.60} has no whole number for {name}")
        return value


def read_legacy(data: bytes) -> Program:
    message = schema.parse("Program", data)
    if not message.blocks or not message.blocks[0].ops:
        raise Malformed("it holds no ops, so it is no Paddle program")
    limits.NODES.require(len(message.blocks), "it", Malformed)
    limits.NODES.require(sum(len(block.ops) for block in message.blocks), "it", Malformed)
    limits.VARIABLES.require(sum(len(block.variables) for block in message.blocks), "it", Malformed)
    return _Reader(message.blocks, message.writer.number).read()


class _Reader:
    def __init__(self, blocks: Sequence[Any], writer: int) -> None:
        self._blocks, self._writer = blocks, writer
        self._variables = {_text(variable.name): variable for block in blocks for variable in block.variables}
        self._program = Program(is_pir=False)
        self._entered: set[int] = set()
        self._fed: dict[int, Declared] = {}
        self._fetched: dict[int, tuple[str, str]] = {}

    def read(self) -> Program:
        scope, program = Scope(), self._program
        for name, variable in self._variables.items():
            if variable.persistable and variable.type.kind == schema.DENSE_TENSOR:
                program.parameters[name] = self._declared(name)
                scope.define(name, name, is_parameter=True)
        self._block(0, scope)
        program.op_names = {_text(op.type) for block in self._blocks for op in block.ops}
        program.inputs = [self._fed[column] for column in sorted(self._fed)]
        fetched = [self._fetched[column] for column in sorted(self._fetched)]
        program.results, outputs = [name for name, _ in fetched], [value for _, value in fetched]
        program.vectors = [self._is_one_element_vector(name) for name in program.results]
        program.main = Block([declared.name for declared in program.inputs], scope.nodes, outputs)
        return program

    def _tensor(self, name: str) -> Any:
        variable = self._variables.get(name)
        if variable is None or variable.type.kind != schema.DENSE_TENSOR:
            raise Malformed(f"{name!r:.80} is not a dense tensor")
        return variable.type.dense.tensor

    def _declared(self, name: str) -> Declared:
        tensor = self._tensor(name)
        return Declared(name, dtype_of(tensor.dtype), declared_shape(tensor.shape))

    def _block(self, index: int, scope: Scope) -> Scope:
        if index in self._entered or not 0 <= index < len(self._blocks):
            raise Malformed(f"it refers to block {index}, which is missing or belongs to another op")
        self._entered.add(index)
        block = self._blocks[index]
        for variable in block.variables:
            if variable.type.kind == schema.TENSOR_ARRAY and not scope.knows(variable.name):
                scope.nodes.append(Node("create_array", [], [scope.write(variable.name)], {}, variable.name))
        ops = list(map(_Op, block.ops))
        branches = _Branches(ops)
        for position, op in enumerate(ops):
            if op.type in _NO_EFFECT or position in branches.absorbed:
                continue
            node = Node(op.type, [], [], {}, module=layer_path(op.attributes.get("op_namescope")))
            node.name = scope.fresh(op.type)
            if op.type == "feed":
                name = op.one("Out", of_outputs=True)
                self._fed[op.whole_number("col", len(self._fed))] = self._declared(name)
                scope.define(name, name)
            elif op.type in ("fetch", "fetch_v2"):
                self._fetched[op.whole_number("col", len(self._fetched))] = op.one("X"), scope.read(op.one("X"))
            elif op.type in ("conditional_block", "conditional_block_infer"):
                self._branch(node, *branches.at(position), scope)
            elif op.type == "while":
                self._loop(node, op, scope)
            elif op.type == "print":
                value = scope.read(op.one("In"))
                scope.nodes.append(Node("assign", [value], list(map(scope.write, op.outputs.get("Out", []))), {}))
            elif op.type in FORMS:
                self._translated(node, op, FORMS[op.type], scope)
            else:
                self._as_it_is(node, op, scope)
        return scope

    def _branch(self, node: Node, then: _Op, otherwise: _Op | None, selections: list[_Op], scope: Scope) -> None:
        node.op, node.inputs = "if", [scope.read(then.one("Cond"))]
        arms = [
            (
                self._block(op.whole_number("sub_block"), Scope(scope)) if op else Scope(scope),
                [selection.inputs["X"][taken] for selection in selections],
            )
            for op, taken in ((then, 1), (otherwise, 0))
        ]
        scope.branch(node, arms, [selection.one("Out", of_outputs=True) for selection in selections])

    def _loop(self, node: Node, op: _Op, scope: Scope) -> None:
        condition = op.one("Condition")
        node.op, node.inputs = "while", [scope.read(condition)]
        scope.loop(node, self._block(op.whole_number("sub_block"), Scope(scope, repeats=True)), [], [condition], [])

    def _translated(self, node: Node, op: _Op, form: Form, scope: Scope) -> None:
        node.op = form.op
        if op.type == "slice" and self._is_array(op.one("Input")):
            node.op = "slice_array" if any(map(self._is_array, op.outputs.get("Out", []))) else "slice_array_dense"
        node.inputs = [self._operand(op, slots, node, scope) for slots in form.inputs.split()]
        if op.type in BROADCASTING and op.whole_number("axis", -1) != -1:
            x, y = node.inputs
            node.inputs = [scope.add("align", pair, node, axis=op.attributes["axis"]) for pair in ((x, y), (y, x))]
        renames = dict(pair.split("=") for pair in form.renames.split())
        attributes = op.attributes | {new: op.attributes[old] for old, new in renames.items() if old in op.attributes}
        if op.type == "range":  # Only its variables tell its type.
            attributes["dtype"] = self._tensor(op.one("Start")).dtype
        try:
            attributes |= form.adjust(attributes) if form.adjust else {}
        except (ValueError, TypeError, AttributeError):
            raise Malformed(f"its op {op.type!r} has attributes of the wrong kind") from None
        # Legacy ops carry many settings for other devices and for training. The function says which ones count.
        for position, name in enumerate(_parameters(OPS.ops[node.op].function)):
            value = attributes.get(name)
            if value is None or (position < len(node.inputs) and node.inputs[position]):
                continue
            if isinstance(value, _Variable):
                node.inputs += [None] * (position + 1 - len(node.inputs))
                node.inputs[position] = _gathered(value.names, node, scope)
            else:
                node.attributes[name] = (None if value == -1 else dtype_of(value)) if name.endswith("dtype") else value
        if form.op in ("strided_slice", "set_value") and self._writer < _PADDLE_3:
            self._reach_the_front(node.attributes)
        scope.nodes.append(node)
        for slot in form.outputs.split():
            variables = op.outputs.get(slot.rstrip("*"), [])
            if variables and slot.endswith("*"):
                node.outputs.append(scope.fresh(op.type))
                parts: list[str | None] = [*map(scope.write, variables)]
                scope.nodes.append(
                    Node("builtin.split", node.outputs[-1:], parts, {}, scope.fresh("split"), node.module)
                )
            elif variables and node.op in _GAVE_VECTORS and self._is_one_element_vector(variables[0]):
                node.outputs.append(scope.fresh(op.type))
                vector = scope.write(variables[0])
                scope.nodes.append(Node("at_least_1d", node.outputs[-1:], [vector], {}, vector, node.module))
            else:
                node.outputs.append(scope.write(variables[0]) if variables else None)

    def _is_array(self, name: str) -> bool:
        return name in self._variables and self._variables[name].type.kind == schema.TENSOR_ARRAY

    def _is_one_element_vector(self, name: str) -> bool:
        return name in self._variables and list(self._variables[name].type.dense.tensor.shape) == [1]

    def _reach_the_front(self, attributes: dict[str, Any]) -> None:
        """Paddle 2 writes x[::-1] with the end -1, which Paddle 3 takes for the last element."""
        ends, steps = attributes.get("ends"), attributes.get("strides", attributes.get("steps"))
        if not isinstance(ends, list) or not isinstance(steps, list):
            return
        for axis, (end, step) in enumerate(zip(ends, steps, strict=False)):
            if end == -1 and isinstance(step, int) and step < 0:
                ends[axis] = 1 - 2**31
                self._program.misread = "it misreads the reversed slices that Paddle 2 wrote"

    def _operand(self, op: _Op, slots: str, node: Node, scope: Scope) -> str | None:
        for slot in slots.split("|"):
            variables = (op.outputs | op.inputs).get(slot.rstrip("*"))
            if variables:
                return _gathered(variables if slot.endswith("*") else variables[0], node, scope)
        return None

    def _as_it_is(self, node: Node, op: _Op, scope: Scope) -> None:
        """An op without a PIR form takes and gives its variables in the file's order."""
        node.inputs = [scope.read(variable) for variables in op.inputs.values() for variable in variables]
        node.outputs = [scope.write(variable) for variables in op.outputs.values() for variable in variables]
        written = (self._variables.get(variable) for variables in op.outputs.values() for variable in variables)
        node.shapes = [variable and declared_shape(variable.type.dense.tensor.shape) for variable in written]
        node.attributes = {name: value for name, value in op.attributes.items() if not _NOTES.fullmatch(name)}
        scope.nodes.append(node)
        if (
            not any(isinstance(value, _Variable) for value in op.attributes.values())
            and "sub_block" not in op.attributes
        ):
            self._program.steps[node.name] = partial(self._alone, op)

    def _alone(self, op: _Op) -> Step:
        """A program of this one op, which takes its inputs and returns its outputs."""
        program = schema.message("Program")()
        block = program.blocks.add(index=0, parent=-1)
        alone = type(op.message)()
        alone.CopyFrom(op.message)
        ends: dict[str, list[Any]] = {"feed": [], "fetch": []}
        for kind, code, slots in (
            ("feed", schema.FEED_LIST, alone.inputs),
            ("fetch", schema.FETCH_LIST, alone.outputs),
        ):
            block.variables.add(name=kind, type={"kind": code}, persistable=True)
            for slot in slots:
                for position, original in enumerate(slot.variables):
                    self._tensor(original)
                    column = len(ends[kind])
                    slot.variables[position] = name = f"{kind}_{column}"
                    block.variables.add(name=name, type=self._variables[original].type)
                    source, target = (kind, name) if kind == "feed" else (name, kind)
                    end = type(alone)(type=kind, attributes=[{"name": "col", "kind": 0, "int": column}])
                    end.inputs.add(name="X", variables=[source])
                    end.outputs.add(name="Out", variables=[target])
                    ends[kind].append(end)
        block.ops.extend([*ends["feed"], alone, *ends["fetch"]])
        return Step(program.SerializeToString(), [None] * len(ends["fetch"]))


class _Branches:
    """Paddle writes one `if` as two conditional blocks, on a condition and its negation, and then selects results."""

    def __init__(self, ops: list[_Op]) -> None:
        self.absorbed: set[int] = set()
        self._ops = ops
        self._then: dict[int, int] = {}
        self._selections: dict[int, list[_Op]] = {}
        negations, masks, pairs = {}, {}, {}
        waiting: dict[str, int] = {}
        for position, op in enumerate(ops):
            if op.type == "logical_not":
                negations[op.one("Out", of_outputs=True)] = op.one("X")
            elif op.type == "cast":
                masks[op.one("Out", of_outputs=True)] = op.one("X")
            elif op.type.startswith("conditional_block"):
                negated = negations.get(op.one("Cond"), "")
                if negated in waiting:
                    self._then[position] = waiting.pop(negated)
                    self.absorbed.add(self._then[position])
                    pairs[negated] = position
                else:
                    waiting[op.one("Cond")] = position
                    pairs[op.one("Cond")] = position
            elif op.type == "select_input" and len(op.inputs.get("X", [])) == 2:
                pair = pairs.get(masks.get(op.one("Mask"), ""))
                if pair is not None:
                    self._selections.setdefault(pair, []).append(op)
                    self.absorbed.add(position)

    def at(self, position: int) -> tuple[_Op, _Op | None, list[_Op]]:
        op, selections = self._ops[position], self._selections.get(position, [])
        return (self._ops[self._then[position]], op, selections) if position in self._then else (op, None, selections)


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _gathered(variables: str | list[str], node: Node, scope: Scope) -> str:
    if isinstance(variables, str):
        return scope.read(variables)
    return scope.add("builtin.combine", list(map(scope.read, variables)), node)


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    if isinstance(value, bytes):
        raise Malformed("it is damaged: a name in it is not text")
    return value


def _attribute(attribute: Any) -> Any:
    if not 0 <= attribute.kind < len(schema.ATTRIBUTE_FIELDS):
        raise Malformed(f"it has an attribute of the unknown kind {attribute.kind}")
    field = schema.ATTRIBUTE_FIELDS[attribute.kind]
    value = getattr(attribute, field)
    items = list(value) if field.endswith("s") else [value]
    if field.startswith("scalar"):
        items = [getattr(item, _SCALAR_FIELDS.get(item.kind, "double")) for item in items]
    elif field.startswith(("string", "variable")):
        items = list(map(_text, items))
    value = items if field.endswith("s") else items[0]
    return _Variable(value) if field.startswith("variable") else value
